//! A small matrix product that reads its left factor where it lies, such as in the patches of an image.

use pulp::Simd;

use crate::compute::lanes::{Lanes, MOST_LANES, add_outer_product};

/// Places in a buffer, ascending.
pub struct Offsets(Vec<usize>);

impl FromIterator<usize> for Offsets {
    fn from_iter<I: IntoIterator<Item = usize>>(offsets: I) -> Self {
        let offsets = Vec::from_iter(offsets);
        assert!(offsets.is_sorted());
        Self(offsets)
    }
}

/// The first of some [`Offsets`].
#[derive(Clone, Copy)]
pub struct Places<'a>(&'a [usize]);

impl Offsets {
    pub fn all(&self) -> Places<'_> {
        Places(&self.0)
    }

    pub fn first(&self, count: usize) -> Places<'_> {
        Places(&self.0[..count])
    }
}

impl Places<'_> {
    fn last(self) -> usize {
        self.0[self.0.len() - 1]
    }
}

pub struct Product<'a> {
    /// Each entry is at the sum of its row's place and its column's.
    pub left: (&'a [f32], [Places<'a>; 2]),
    /// With the distance between its rows.
    pub right: (&'a [f32], usize),
    /// Of the right factor and the result: a multiple of [`MOST_LANES`].
    pub width: usize,
    /// What each row of the result starts from, if not from what the target holds.
    pub start: Option<&'a [f32]>,
}

impl Product<'_> {
    pub fn write(&self, target: &mut [f32], rows: Places) {
        let Self { left: (left, [left_rows, columns]), right: (right, step), width, start } = *self;
        assert!(left_rows.last() + columns.last() < left.len() && (columns.0.len() - 1) * step + width <= right.len());
        assert!(rows.0.len() == left_rows.0.len() && rows.last() + width <= target.len());
        assert!(width.is_multiple_of(MOST_LANES) && start.is_none_or(|start| start.len() >= width));
        write(self, target, rows.0);
    }
}

/// A block has as many sums as keep the multipliers busy, and fit in the registers.
#[pulp::with_simd(write = pulp::Arch::new())]
#[inline(always)]
fn write_with<S: Simd>(simd: S, product: &Product<'_>, target: &mut [f32], rows: &[usize]) {
    if product.width.is_multiple_of(2 * S::F32_LANES) {
        in_blocks::<S, 6, 2>(simd, product, target, rows);
    } else {
        in_blocks::<S, 8, 1>(simd, product, target, rows);
    }
}

#[inline(always)]
fn in_blocks<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    product: &Product,
    target: &mut [f32],
    rows: &[usize],
) {
    let Product { left: (left, [Places(left_rows), Places(columns)]), right: (right, step), width, start } = *product;
    for at in (0..width).step_by(VECTORS * S::F32_LANES) {
        for (left_rows, rows) in left_rows.chunks(ROWS).zip(rows.chunks(ROWS)) {
            // SAFETY: the last places were checked against the buffers, and the others are before them.
            unsafe {
                let (mut sums, mut starts) = ([[Lanes::zero(simd); VECTORS]; ROWS], [left.as_ptr(); ROWS]);
                for (row, start) in starts.iter_mut().enumerate() {
                    *start = start.add(*left_rows.get(row).unwrap_or(&left_rows[0]));
                }
                let mut next = right.as_ptr().add(at);
                for &column in columns {
                    let factors = next.cast::<[S::f32s; VECTORS]>().read_unaligned();
                    next = next.wrapping_add(step);
                    add_outer_product(&mut sums, |row| *starts[row].add(column), factors);
                }
                for (row, sums) in sums.into_iter().enumerate() {
                    let Some(place) = rows.get(row) else { continue };
                    let own = target.as_mut_ptr().add(place + at).cast::<S::f32s>();
                    let first = start.map_or(own.cast_const(), |start| start.as_ptr().add(at).cast());
                    for (vector, sum) in sums.into_iter().enumerate() {
                        own.add(vector).write_unaligned(simd.add_f32s(first.add(vector).read_unaligned(), sum.1));
                    }
                }
            }
        }
    }
}
