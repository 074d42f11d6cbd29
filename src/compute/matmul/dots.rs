//! A few rows times a matrix whose columns are contiguous, as a small batch meets a linear layer's weight.
//!
//! A general product would first turn the whole matrix over, which costs as much as ten rows do.

use faer::{Accum, MatMut, MatRef};
use pulp::Simd;

const MOST_ROWS: usize = 32;
/// Each result ends with a sum across a vector, which shorter products do not repay.
const LEAST_DEPTH: usize = 128;

pub fn suits(left: MatRef<f32>, right: MatRef<f32>) -> bool {
    left.nrows() <= MOST_ROWS && left.ncols() >= LEAST_DEPTH && left.col_stride() == 1 && right.row_stride() == 1
}

/// The factors must [suit](suits).
#[pulp::with_simd(multiply = pulp::Arch::new())]
#[inline(always)]
pub fn multiply_with<S: Simd>(
    simd: S,
    target: MatMut<'_, f32>,
    write: Accum,
    left: MatRef<'_, f32>,
    right: MatRef<'_, f32>,
) {
    let mut product = Product { target, write, factors: [left, right.transpose()] };
    // The columns of a strip stay in cache until every row has met them.
    for first in (0..right.ncols()).step_by(4) {
        for row in (0..left.nrows()).step_by(5) {
            match left.nrows() - row {
                1 => product.block::<S, 1, 4>(simd, row, first),
                2 => product.block::<S, 2, 4>(simd, row, first),
                3 => product.block::<S, 3, 4>(simd, row, first),
                _ => {
                    product.block::<S, 5, 2>(simd, row, first);
                    product.block::<S, 5, 2>(simd, row, first + 2);
                }
            }
        }
    }
}

struct Product<'a> {
    target: MatMut<'a, f32>,
    write: Accum,
    /// The right one is transposed, so that both have contiguous rows.
    factors: [MatRef<'a, f32>; 2],
}

impl Product<'_> {
    /// What lies past the target's edge is computed from its last row or column, and not written.
    #[inline(always)]
    fn block<S: Simd, const ROWS: usize, const COLUMNS: usize>(&mut self, simd: S, row: usize, column: usize) {
        let ([left, right], depth) = (self.factors, self.factors[0].ncols());
        let start = |factor: MatRef<f32>, row: usize| factor.ptr_at(row.min(factor.nrows() - 1), 0);
        let rows: [_; ROWS] = std::array::from_fn(|own| start(left, row + own));
        let columns: [_; COLUMNS] = std::array::from_fn(|own| start(right, column + own));
        let (mut sums, whole) = ([[simd.splat_f32s(0.0); COLUMNS]; ROWS], depth - depth % S::F32_LANES);
        for at in (0..whole).step_by(S::F32_LANES) {
            for (sums, row) in sums.iter_mut().zip(rows) {
                for (sum, column) in sums.iter_mut().zip(columns) {
                    // SAFETY: each has `depth` contiguous values.
                    let [a, b] = unsafe {
                        [
                            row.add(at).cast::<S::f32s>().read_unaligned(),
                            column.add(at).cast::<S::f32s>().read_unaligned(),
                        ]
                    };
                    *sum = simd.mul_add_e_f32s(a, b, *sum);
                }
            }
        }
        for (sums, row) in sums.into_iter().zip(row..left.nrows()) {
            for (sum, column) in sums.into_iter().zip(column..right.nrows()) {
                let sum = (whole..depth)
                    .fold(simd.reduce_sum_f32s(sum), |sum, at| sum + left[(row, at)] * right[(column, at)]);
                let own = &mut self.target[(row, column)];
                *own = if self.write == Accum::Add { *own + sum } else { sum };
            }
        }
    }
}
