//! Batched matrix products into any strided destination.
//!
//! On a CPU they go to faer. libtorch would call MKL, which runs at half the rate on AMD processors.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use tch::{Device, Kind, Tensor};

use super::libtorch::{add_scaled, parallel_for};

/// Multiplications that make a thread worth waking.
const WORK_PER_THREAD: usize = 1 << 19;
/// A matrix is cut among threads at multiples of the widest vector.
const LANES: usize = 16;

/// What a product does to its destination.
#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    Replace,
    Add,
}

impl Write {
    /// `values` may be of another type, and on another device.
    pub(super) fn apply(self, target: &Tensor, values: &Tensor) {
        match self {
            Self::Replace => target.shallow_clone().copy_(values),
            Self::Add => add_scaled(target, &values.to(target.device()), 1.0),
        }
    }
}

/// `[batch, m, k]` times `[batch, k, n]`, outside autograd.
pub fn product(left: &Tensor, right: &Tensor) -> Tensor {
    let (left_size, right_size) = (left.size(), right.size());
    let result = Tensor::empty([left_size[0], left_size[1], right_size[2]], (left.kind(), left.device()));
    product_into(&result, Write::Replace, left, right);
    result
}

/// As [`product`], into `target`, which must share no memory with the factors or among its own elements.
pub fn product_into(target: &Tensor, write: Write, left: &Tensor, right: &Tensor) {
    let (kind, device) = (left.kind(), left.device());
    if (target.kind(), target.device()) != (kind, device) {
        write.apply(target, &product(left, right));
    } else if device == Device::Cpu && kind == Kind::Float {
        on_cpu(&Matrices::of(target), write, &Matrices::of(left), &Matrices::of(right));
    } else if device == Device::Cpu && !has_instructions_for(kind) {
        write.apply(target, &product(&left.to_kind(Kind::Float), &right.to_kind(Kind::Float)));
    } else if write == Write::Add {
        drop(target.shallow_clone().baddbmm_(left, right));
    } else {
        drop(left.bmm_out(target, right));
    }
}

/// Without them, libtorch multiplies 16-bit matrices many times slower than they can be widened.
fn has_instructions_for(kind: Kind) -> bool {
    #[cfg(target_arch = "x86_64")]
    return kind == Kind::BFloat16 && is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn on_cpu(target: &Matrices, write: Write, left: &Matrices, right: &Matrices) {
    let ([batch, rows, columns], depth) = (target.size, left.size[2]);
    assert!(left.size == [batch, rows, depth] && right.size == [batch, depth, columns], "the factors' shapes differ");
    let threads = (batch * rows * columns * depth / WORK_PER_THREAD).clamp(1, tch::get_num_threads() as usize);
    let cuts = if batch % threads == 0 { 1 } else { threads };
    let accumulate = if write == Write::Add { Accum::Add } else { Accum::Replace };
    let job = |index: usize| {
        let (matrix, cut) = (index / cuts, index % cuts);
        let part = |length: usize| {
            let width = length.div_ceil(cuts).next_multiple_of(LANES);
            (cut * width).min(length)..((cut + 1) * width).min(length)
        };
        let (rows, columns) = if rows > columns { (part(rows), 0..columns) } else { (0..rows, part(columns)) };
        if rows.is_empty() || columns.is_empty() {
            return;
        }
        // SAFETY: the blocks lie within tensors whose shapes were checked, and no two jobs write the same one.
        unsafe {
            let read = |from: &Matrices, row, column, rows, columns| {
                MatRef::from_raw_parts(from.at(matrix, row, column), rows, columns, from.stride[1], from.stride[2])
            };
            let [_, down, across] = target.stride;
            let corner = target.at(matrix, rows.start, columns.start);
            matmul(
                MatMut::from_raw_parts_mut(corner, rows.len(), columns.len(), down, across),
                accumulate,
                read(left, rows.start, 0, rows.len(), depth),
                read(right, 0, columns.start, depth, columns.len()),
                1.0,
                Par::Seq,
            );
        }
    };
    if threads == 1 { (0..batch).for_each(job) } else { parallel_for(batch * cuts, job) }
}

/// The memory of a three-dimensional fp32 tensor on the CPU.
struct Matrices {
    start: *mut f32,
    size: [usize; 3],
    stride: [isize; 3],
}

// SAFETY: it is only an address; `on_cpu` keeps the threads' writes apart.
unsafe impl Sync for Matrices {}

impl Matrices {
    fn of(tensor: &Tensor) -> Self {
        let three = |values: Vec<i64>| <[i64; 3]>::try_from(values).expect("a batch of matrices has three dimensions");
        Self {
            start: tensor.data_ptr().cast(),
            size: three(tensor.size()).map(|length| length as usize),
            stride: three(tensor.stride()).map(|step| step as isize),
        }
    }

    fn at(&self, matrix: usize, row: usize, column: usize) -> *mut f32 {
        let [next, down, across] = self.stride;
        self.start.wrapping_offset(matrix as isize * next + row as isize * down + column as isize * across)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_equal_libtorchs_for_every_orientation_and_thread_count() {
        let random = |batch, rows, columns, transposed| match transposed {
            false => Tensor::rand([batch, rows, columns + 3], tch::kind::FLOAT_CPU).narrow(2, 1, columns),
            true => Tensor::rand([batch, columns, rows], tch::kind::FLOAT_CPU).transpose(1, 2),
        };
        for threads in [1, 3] {
            tch::set_num_threads(threads);
            for (batch, m, k, n) in [(1, 1, 1, 1), (2, 5, 1, 7), (1, 130, 200, 70), (3, 17, 300, 260), (2, 1, 9, 40)] {
                for flips in 0..8 {
                    let (left, right) = (random(batch, m, k, flips & 1 > 0), random(batch, k, n, flips & 2 > 0));
                    let target = random(batch, m, n, flips & 4 > 0).fill_(f64::NAN);
                    product_into(&target, Write::Replace, &left, &right);
                    product_into(&target, Write::Add, &left, &right);
                    assert!(target.allclose(&(left.bmm(&right) * 2), 1e-5, 1e-6, false), "{batch} {m} {k} {n}");
                }
            }
        }
    }
}
