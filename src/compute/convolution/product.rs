//! A small matrix product that reads its left factor where it lies, such as in the patches of an image.

use multiversion::multiversion;
use multiversion::target::target_cfg_f;

use crate::compute::lanes::{LANES, Lanes};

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
    /// Of the right factor and the result: a multiple of [`LANES`].
    pub width: usize,
    /// What each row of the result starts from, if not from what the target holds.
    pub start: Option<&'a [f32]>,
}

impl Product<'_> {
    pub fn write(&self, target: &mut [f32], rows: Places) {
        let Self { left: (left, [left_rows, columns]), right: (right, step), width, start } = *self;
        assert!(left_rows.last() + columns.last() < left.len() && (columns.0.len() - 1) * step + width <= right.len());
        assert!(rows.0.len() == left_rows.0.len() && rows.last() + width <= target.len());
        assert!(width.is_multiple_of(LANES) && start.is_none_or(|start| start.len() >= width));
        write(self, target, rows.0);
    }
}

#[multiversion(targets("x86_64+avx512f+fma", "x86_64+avx2+fma"))]
fn write(product: &Product, target: &mut [f32], rows: &[usize]) {
    // As many as keep both multipliers busy, and fit in the registers.
    const ROWS: usize = if target_cfg_f!(target_feature = "avx512f") { 8 } else { 6 };
    let Product { left: (left, [Places(left_rows), Places(columns)]), right: (right, step), width, start } = *product;
    for at in (0..width).step_by(LANES) {
        for (left_rows, rows) in left_rows.chunks(ROWS).zip(rows.chunks(ROWS)) {
            // SAFETY: the last places were checked against the buffers, and the others are before them.
            unsafe {
                let read = |values: &[f32], at: usize| values.as_ptr().add(at).cast::<Lanes>().read();
                let (mut sums, mut starts) = ([Lanes::ZERO; ROWS], [left.as_ptr(); ROWS]);
                for row in 0..ROWS {
                    starts[row] = starts[row].add(left_rows[row.min(rows.len() - 1)]);
                }
                let mut factors = right.as_ptr().add(at);
                for &column in columns {
                    let own = factors.cast::<Lanes>().read();
                    factors = factors.wrapping_add(step);
                    for row in 0..ROWS {
                        sums[row] = sums[row].plus(*starts[row].add(column), own);
                    }
                }
                for (row, sum) in sums.into_iter().enumerate() {
                    if let Some(place) = rows.get(row) {
                        let first = start.map_or_else(|| read(target, place + at), |start| read(start, at));
                        target.as_mut_ptr().add(place + at).cast::<Lanes>().write(first + sum);
                    }
                }
            }
        }
    }
}
