//! Batched matrix products into any strided destination.
//!
//! On a CPU they go to faer, but for those that `dots` or `packed` does faster. libtorch would call MKL, which runs at
//! half the rate on AMD processors.

mod dots;
#[cfg(target_arch = "x86_64")]
mod packed;

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use tch::{Device, Kind, Tensor};

use super::host::has_own_kernels;
use super::libtorch::{add_scaled, parallel_for};

/// Multiplications that make a thread worth waking.
const WORK_PER_THREAD: usize = 1 << 19;
/// A matrix is cut among threads at multiples of the widest vector.
const LANES: usize = 16;
/// faer packs all the columns that it is given, and these many stay in the second cache.
const PANEL: usize = 384;
const LEAST_DEPTH_TO_TURN: i64 = 32;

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
    } else if has_own_kernels(left) {
        // A long product repays turning the left factor, whose columns would otherwise evict each other from the cache.
        let is_long = left.size()[2] >= LEAST_DEPTH_TO_TURN && right.size()[2] >= PANEL as i64;
        let left = if is_long && left.stride()[1] == 1 && left.stride()[2] != 1 { &by_rows(left) } else { left };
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

/// A copy whose rows are contiguous, of matrices whose columns are. libtorch's own takes twice as long.
fn by_rows(matrices: &Tensor) -> Tensor {
    const BAND: usize = 256;
    let from @ Matrices { size: [batch, rows, depth], .. } = &Matrices::of(matrices);
    let (lines, bands) = (depth.div_ceil(LANES), rows.div_ceil(BAND));
    let copy = Tensor::empty([*batch, *rows, lines * LANES].map(|size| size as i64), tch::kind::FLOAT_CPU);
    let to = &Matrices::of(&copy);
    parallel_for(batch * bands, |index| {
        let (matrix, band) = (index / bands, index % bands * BAND..(index % bands * BAND + BAND).min(*rows));
        for first in (0..*depth).step_by(8) {
            let column = |own: usize| from.corner(matrix, &[band.clone(), (first + own).min(depth - 1)..*depth]);
            let (columns, target) =
                (std::array::from_fn::<_, 8, _>(column), to.corner(matrix, &[band.clone(), first..first + 8]));
            for row in 0..band.len() {
                // SAFETY: the corners were checked, and each band has one thread.
                unsafe {
                    target.add(row * lines * LANES).cast::<[f32; 8]>().write(columns.map(|column| *column.add(row)))
                }
            }
        }
    });
    copy.narrow(2, 0, *depth as i64)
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
            let factors =
                [left.read(matrix, &[rows.clone(), 0..depth]), right.read(matrix, &[0..depth, columns.clone()])];
            on_one_thread(target.write(matrix, &[rows, columns]), accumulate, factors);
        }
    };
    if threads == 1 { (0..batch).for_each(job) } else { parallel_for(batch * cuts, job) }
}

fn on_one_thread(mut target: MatMut<f32>, write: Accum, [left, right]: [MatRef<f32>; 2]) {
    if dots::suits(left, right) {
        return dots::multiply(target, write, left, right);
    }
    #[cfg(target_arch = "x86_64")]
    let done = packed::multiply(target.as_mut(), write, left, right);
    #[cfg(not(target_arch = "x86_64"))]
    let done = 0;
    for first in (done..right.ncols()).step_by(PANEL) {
        let width = PANEL.min(right.ncols() - first);
        matmul(target.as_mut().subcols_mut(first, width), write, left, right.subcols(first, width), 1.0, Par::Seq);
    }
}

/// The memory of a three-dimensional fp32 tensor on the CPU.
pub(super) struct Matrices {
    start: *mut f32,
    size: [usize; 3],
    stride: [isize; 3],
}

// SAFETY: it is only an address; those who write keep their threads apart.
unsafe impl Sync for Matrices {}

impl Matrices {
    pub fn of(tensor: &Tensor) -> Self {
        let three = |values: Vec<i64>| <[i64; 3]>::try_from(values).expect("a batch of matrices has three dimensions");
        Self {
            start: tensor.data_ptr().cast(),
            size: three(tensor.size()).map(|length| length as usize),
            stride: three(tensor.stride()).map(|step| step as isize),
        }
    }

    /// # Safety
    /// The tensor must be alive, and nothing may write to these rows and columns meanwhile.
    pub unsafe fn read(&self, matrix: usize, part @ [rows, columns]: &[Range<usize>; 2]) -> MatRef<'_, f32> {
        unsafe {
            MatRef::from_raw_parts(self.corner(matrix, part), rows.len(), columns.len(), self.stride[1], self.stride[2])
        }
    }

    /// # Safety
    /// As for [`Self::read`], and nothing else may read them either.
    pub unsafe fn write(&self, matrix: usize, part @ [rows, columns]: &[Range<usize>; 2]) -> MatMut<'_, f32> {
        unsafe {
            MatMut::from_raw_parts_mut(
                self.corner(matrix, part),
                rows.len(),
                columns.len(),
                self.stride[1],
                self.stride[2],
            )
        }
    }

    fn corner(&self, matrix: usize, [rows, columns]: &[Range<usize>; 2]) -> *mut f32 {
        assert!(matrix < self.size[0] && rows.end <= self.size[1] && columns.end <= self.size[2]);
        let [next, down, across] = self.stride;
        self.start
            .wrapping_offset(matrix as isize * next + rows.start as isize * down + columns.start as isize * across)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPES: [(i64, i64, i64, i64); 9] = [
        (1, 1, 1, 1),
        (2, 5, 1, 7),
        (1, 130, 200, 70),
        (3, 17, 300, 260),
        (2, 1, 9, 40),
        (1, 300, 40, 1000),
        (1, 6, 131, 9),
        (2, 8, 128, 2),
        (1, 9, 250, 7),
    ];

    #[test]
    fn products_equal_libtorchs_for_every_orientation_and_thread_count() {
        let random = |batch, rows, columns, transposed| match transposed {
            false => Tensor::rand([batch, rows, columns + 3], tch::kind::FLOAT_CPU).narrow(2, 1, columns),
            true => Tensor::rand([batch, columns, rows], tch::kind::FLOAT_CPU).transpose(1, 2),
        };
        for threads in [1, 3] {
            tch::set_num_threads(threads);
            for (batch, m, k, n) in SHAPES {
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
