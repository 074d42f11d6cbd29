//! Large products with AVX2, by the method of Goto and van de Geijn (2008).
//!
//! A block of the right factor is copied into strips that stay in the second cache, and the left one's rows pass over
//! them where they lie. Unlike in faer, the next block is fetched meanwhile, so little waits for main memory.

use std::arch::x86_64::*;
use std::cell::RefCell;

use faer::{Accum, MatMut, MatRef};
use pulp::f32x8;
use pulp::x86::{Arch, V3};

use crate::compute::lanes::{Lanes, add_outer_product};

/// Of a tile, whose sums take twelve of the sixteen registers.
const ROWS: usize = 6;
/// Of a strip: two vectors, and one cache line.
const WIDTH: usize = 16;
const MOST_DEPTH: usize = 768;
/// Two blocks fit a second cache of 512 kB.
const LINES_A_BLOCK: usize = 3456;
/// A thinner product does not repay the copy.
const LEAST_SIDE: usize = 32;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line([f32; WIDTH]);

/// What a tile fetches for later ones, a line at a time: a burst would make it wait.
#[derive(Clone, Copy)]
struct Coming<'a> {
    /// Of the left factor.
    row: *const f32,
    /// Of the right factor's next block.
    lines: &'a [*const f32],
}

thread_local! {
    static STRIPS: RefCell<Vec<Line>> = RefCell::new(vec![Line([0.0; WIDTH]); LINES_A_BLOCK]);
}

/// Writes as many of the target's first columns as suit this kernel, and says how many. A processor with AVX-512 gets
/// none, since faer has wider kernels for it.
pub fn multiply(target: MatMut<f32>, write: Accum, left: MatRef<f32>, right: MatRef<f32>) -> usize {
    let is_large = left.nrows().min(left.ncols()).min(right.ncols()) >= LEAST_SIDE;
    match Arch::new() {
        Arch::V3(simd) if is_large => whole_strips(simd, target, write, [left, right]),
        _ => 0,
    }
}

fn whole_strips(simd: V3, mut target: MatMut<f32>, write: Accum, [left, right]: [MatRef<f32>; 2]) -> usize {
    assert!(target.shape() == (left.nrows(), right.ncols()) && left.ncols() == right.nrows());
    if [target.col_stride(), left.col_stride()] != [1, 1] || ![right.row_stride(), right.col_stride()].contains(&1) {
        return 0;
    }
    let (depth, columns) = (right.nrows(), right.ncols() / WIDTH * WIDTH);
    let height = depth.div_ceil(depth.div_ceil(MOST_DEPTH)).next_multiple_of(WIDTH);
    let width = LINES_A_BLOCK / height * WIDTH;
    let block =
        |(top, first): (usize, usize)| right.get(top..depth.min(top + height), first..columns.min(first + width));
    let corners = (0..depth).step_by(height).flat_map(|top| (0..columns).step_by(width).map(move |first| (top, first)));
    let mut corners = corners.peekable();
    while let Some((top, first)) = corners.next() {
        let (own, next) = (block((top, first)), corners.peek().map(|&next| lines_of(block(next))).unwrap_or_default());
        let (target, write) =
            (target.as_mut().subcols_mut(first, own.ncols()), if top == 0 { write } else { Accum::Add });
        // SAFETY: `simd` shows that the processor has the instructions, and the shapes and strides were checked.
        STRIPS.with_borrow_mut(|strips| unsafe {
            let strips = &mut strips[..own.nrows() * own.ncols() / WIDTH];
            pack(own, strips);
            by_tiles(simd, target, write, left.subcols(top, own.nrows()), strips, &next);
        });
    }
    columns
}

/// # Safety
/// The rows of the target and of `left` are contiguous, and the strips are those of a right factor that fits them.
#[target_feature(enable = "avx2,fma")]
unsafe fn by_tiles(
    simd: V3,
    mut target: MatMut<f32>,
    write: Accum,
    left: MatRef<f32>,
    strips: &[Line],
    next: &[*const f32],
) {
    let (rows, depth) = left.shape();
    let mut shares = next.chunks(depth.div_ceil(rows.div_ceil(ROWS)));
    for top in (0..rows).step_by(ROWS) {
        // What lies past the last row is computed from that, and not written.
        let starts = std::array::from_fn(|own| left.ptr_at((top + own).min(rows - 1), 0));
        for (number, strip) in strips.chunks(depth).enumerate() {
            let coming = Coming {
                row: left.ptr_at((top + ROWS + number % ROWS).min(rows), 0),
                lines: shares.next().unwrap_or_default(),
            };
            let own = target.as_mut().submatrix_mut(top, number * WIDTH, ROWS.min(rows - top), WIDTH);
            unsafe { tile(simd, own, write, starts, strip, coming) };
        }
    }
}

/// It is kept apart so that all its addresses stay in registers.
///
/// # Safety
/// Each row of the target is a line's worth of contiguous values, and each of `rows` has a value for each line.
#[inline(never)]
#[target_feature(enable = "avx2,fma")]
unsafe fn tile(simd: V3, target: MatMut<f32>, write: Accum, rows: [*const f32; ROWS], strip: &[Line], coming: Coming) {
    let (corner, step, height) = (target.as_ptr_mut(), target.row_stride(), target.nrows());
    let targets: [_; ROWS] = std::array::from_fn(|row| corner.wrapping_offset(row as isize * step));
    targets.iter().for_each(|row| _mm_prefetch::<_MM_HINT_T0>(row.cast()));
    let mut sums = [[Lanes::zero(simd); 2]; ROWS];
    let mut add = |at: usize, line: &Line| {
        add_outer_product(&mut sums, |row| unsafe { *rows[row].add(at) }, pulp::cast(line.0));
    };
    let (squares, rest) = strip.as_chunks::<WIDTH>();
    for (number, square) in squares.iter().enumerate() {
        _mm_prefetch::<_MM_HINT_T1>(coming.row.wrapping_add(number * WIDTH).cast());
        coming.lines.get(number).inspect(|line| _mm_prefetch::<_MM_HINT_T1>(line.cast()));
        for (four, lines) in square.as_chunks::<4>().0.iter().enumerate() {
            (0..4).for_each(|own| add(number * WIDTH + 4 * four + own, &lines[own]));
        }
    }
    rest.iter().enumerate().for_each(|(own, line)| add(squares.len() * WIDTH + own, line));
    for (row, (target, sums)) in targets.into_iter().zip(sums).enumerate() {
        if row >= height {
            return;
        }
        for (half, sum) in sums.into_iter().enumerate() {
            let own = target.cast::<f32x8>().wrapping_add(half);
            let sum = if write == Accum::Add { Lanes(simd, unsafe { own.read_unaligned() }) + sum } else { sum };
            unsafe { own.write_unaligned(sum.1) };
        }
    }
}

/// The address of each cache line of a block whose rows or columns are contiguous.
fn lines_of(block: MatRef<f32>) -> Vec<*const f32> {
    let block = if block.col_stride() == 1 { block } else { block.transpose() };
    let mut lines = Vec::with_capacity(LINES_A_BLOCK);
    for row in 0..block.nrows() {
        let start = block.ptr_at(row, 0);
        lines.extend((0..block.ncols().div_ceil(WIDTH)).map(|line| start.wrapping_add(line * WIDTH)));
    }
    lines
}

/// # Safety
/// The block's rows or its columns are contiguous.
#[inline(never)]
#[target_feature(enable = "avx2,fma")]
unsafe fn pack(block: MatRef<f32>, strips: &mut [Line]) {
    for (number, strip) in strips.chunks_mut(block.nrows()).enumerate() {
        let columns = block.subcols(number * WIDTH, WIDTH);
        if columns.col_stride() == 1 {
            for (line, row) in strip.iter_mut().zip(0..) {
                line.0 = unsafe { *columns.as_ptr().offset(row * columns.row_stride()).cast() };
            }
            continue;
        }
        let (fours, rest) = strip.as_chunks_mut::<4>();
        for half in 0..2 {
            let starts: [_; 8] = std::array::from_fn(|own| columns.ptr_at(0, 8 * half + own));
            for (number, lines) in fours.iter_mut().enumerate() {
                let rows = turned(starts.map(|start| unsafe { _mm_loadu_ps(start.add(4 * number)) }));
                lines.iter_mut().zip(rows).for_each(|(line, row)| line.0.as_chunks_mut().0[half] = row);
            }
        }
        for (line, row) in rest.iter_mut().zip(4 * fours.len()..) {
            line.0 = std::array::from_fn(|column| columns[(row, column)]);
        }
    }
}

/// From eight columns of four values to four rows of eight.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn turned(columns: [__m128; 8]) -> [[f32; 8]; 4] {
    let [a, b, c, d] = [0, 1, 2, 3].map(|own| _mm256_set_m128(columns[own + 4], columns[own]));
    let (low, high) =
        ([_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)], [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)]);
    pulp::cast([low, high].map(|[ab, cd]| [_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xEE>(ab, cd)]))
}

#[cfg(test)]
mod tests {
    use faer::Mat;

    use super::*;

    /// A processor with AVX-512 runs this too. Small integers make every sum exact.
    #[test]
    fn products_are_exact_at_the_edges_of_tiles_and_blocks_and_write_nothing_else() {
        let Some(simd) = V3::try_new() else { return };
        let numbers = |rows, columns| Mat::from_fn(rows, columns, |i, j| ((i * i + 3 * j + i * j) % 7) as f32 - 3.0);
        for (rows, depth, columns) in [(1, 1, 17), (6, 768, 65), (7, 769, 273), (13, 1601, 31), (37, 35, 1201)] {
            let (left, rights) = (numbers(depth, rows), [numbers(depth, columns), numbers(columns, depth)]);
            for right in [rights[0].as_ref(), rights[1].transpose()] {
                let (mut memory, done) = (Mat::full(columns, rows + 1, f32::NAN), columns / WIDTH * WIDTH);
                let (mut target, factors) = (memory.as_mut().transpose_mut(), [left.transpose(), right]);
                for write in [Accum::Replace, Accum::Add] {
                    assert_eq!(whole_strips(simd, target.as_mut().subrows_mut(0, rows), write, factors), done);
                }
                let sum = |i, j| (0..depth).map(|k| 2.0 * left[(k, i)] * right[(k, j)]).sum::<f32>();
                for (i, j) in (0..=rows).flat_map(|i| (0..columns).map(move |j| (i, j))) {
                    assert!(if i < rows && j < done { target[(i, j)] == sum(i, j) } else { target[(i, j)].is_nan() });
                }
            }
        }
    }
}
