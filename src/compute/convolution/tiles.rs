//! Winograd's transforms between the pixels of a tile and its points, and their transposes.
//!
//! A tile is evaluated at 0, ±A, ±B and infinity. Reciprocal points lose fewer digits than the paper's 1 and 2.

pub use std::f32::consts::{FRAC_1_SQRT_2 as A, SQRT_2 as B};

use pulp::Simd;

use crate::compute::lanes::Lanes;

pub const SIDE: usize = 6;
pub const POINTS: usize = SIDE * SIDE;

type Line<S> = [Lanes<S>; SIDE];

/// A run of tiles, which goes on from one image to the next. Their points are `[tiles, points, channels]`.
pub struct Tiles {
    pub first: usize,
    pub count: usize,
    /// An image's tiles, and the pixels from one to the next.
    pub grid: [usize; 2],
    pub step: usize,
    pub shape: [usize; 3],
    /// How far before an image's corner its first tile starts.
    pub margin: usize,
    pub side: usize,
}

#[pulp::with_simd(spread_inputs = pulp::Arch::new())]
#[inline(always)]
pub fn spread_inputs_with<S: Simd>(simd: S, tiles: &Tiles, images: &[f32], points: &mut [f32]) {
    tiles.spread::<S, SIDE, Inputs>(simd, images, points);
}

/// It adds to the images.
#[pulp::with_simd(gather_inputs = pulp::Arch::new())]
#[inline(always)]
pub fn gather_inputs_with<S: Simd>(simd: S, tiles: &Tiles, points: &[f32], images: &mut [f32]) {
    tiles.gather::<S, SIDE, Inputs>(simd, points, None, images);
}

#[pulp::with_simd(gather_outputs = pulp::Arch::new())]
#[inline(always)]
pub fn gather_outputs_with<S: Simd>(simd: S, tiles: &Tiles, points: &[f32], bias: &[f32], images: &mut [f32]) {
    match tiles.side {
        2 => tiles.gather::<S, 2, Outputs<2>>(simd, points, Some(bias), images),
        _ => tiles.gather::<S, 4, Outputs<4>>(simd, points, Some(bias), images),
    }
}

#[pulp::with_simd(spread_outputs = pulp::Arch::new())]
#[inline(always)]
pub fn spread_outputs_with<S: Simd>(simd: S, tiles: &Tiles, images: &[f32], points: &mut [f32]) {
    match tiles.side {
        2 => tiles.spread::<S, 2, Outputs<2>>(simd, images, points),
        _ => tiles.spread::<S, 4, Outputs<4>>(simd, images, points),
    }
}

/// Along one line of a tile. Each way is the other's transpose.
trait Transform {
    fn to_points<S: Simd>(pixels: Line<S>) -> Line<S>;

    fn to_pixels<S: Simd>(points: Line<S>) -> Line<S>;
}

struct Inputs;

impl Transform for Inputs {
    #[inline(always)]
    fn to_points<S: Simd>(d: Line<S>) -> Line<S> {
        let (even_a, odd_a, even_b, odd_b) =
            (d[4].plus(-2.0, d[2]), d[3].plus(-2.0, d[1]), d[4].plus(-0.5, d[2]), d[3].plus(-0.5, d[1]));
        let (zero, infinity) = ((d[0] + d[4]).plus(-2.5, d[2]), (d[1] + d[5]).plus(-2.5, d[3]));
        [zero, even_a.plus(A, odd_a), even_a.plus(-A, odd_a), even_b.plus(B, odd_b), even_b.plus(-B, odd_b), infinity]
    }

    #[inline(always)]
    fn to_pixels<S: Simd>(v: Line<S>) -> Line<S> {
        let (even_a, odd_a, even_b, odd_b) = (v[1] + v[2], v[1] - v[2], v[3] + v[4], v[3] - v[4]);
        let (second, third) =
            (v[5].plus(-2.0 * A, odd_a).plus(-0.5 * B, odd_b), (v[0] * -2.5).plus(-2.0, even_a).plus(-0.5, even_b));
        [v[0], second, third, (v[5] * -2.5).plus(A, odd_a).plus(B, odd_b), v[0] + even_a + even_b, v[5]]
    }
}

/// Of which a line has this many.
struct Outputs<const PIXELS: usize>;

impl<const PIXELS: usize> Transform for Outputs<PIXELS> {
    #[inline(always)]
    fn to_points<S: Simd>(y: Line<S>) -> Line<S> {
        let (even_a, odd_a, even_b, odd_b) =
            (y[0].plus(0.5, y[2]), y[1].plus(0.5, y[3]), y[0].plus(2.0, y[2]), y[1].plus(2.0, y[3]));
        [
            y[0],
            even_a.plus(A, odd_a),
            even_a.plus(-A, odd_a),
            even_b.plus(B, odd_b),
            even_b.plus(-B, odd_b),
            y[PIXELS - 1],
        ]
    }

    #[inline(always)]
    fn to_pixels<S: Simd>(m: Line<S>) -> Line<S> {
        let (even_a, odd_a, even_b, odd_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
        let second = if PIXELS == 2 { m[5].plus(A, odd_a) } else { odd_a * A }.plus(B, odd_b);
        let (fourth, unused) = (m[5].plus(0.5 * A, odd_a).plus(2.0 * B, odd_b), m[0]);
        [m[0] + even_a + even_b, second, (even_a * 0.5).plus(2.0, even_b), fourth, unused, unused]
    }
}

impl Tiles {
    #[inline(always)]
    fn spread<S: Simd, const PIXELS: usize, T: Transform>(&self, simd: S, images: &[f32], points: &mut [f32]) {
        let (images, zero, runs) = (S::as_simd_f32s(images).0, Lanes::zero(simd), self.shape[2] / S::F32_LANES);
        let mut halfway = [[zero; SIDE]; SIDE];
        for ([rows, columns], points) in
            self.windows(runs).zip(S::as_mut_simd_f32s(points).0.chunks_exact_mut(POINTS * runs))
        {
            for run in 0..runs {
                for row in 0..PIXELS {
                    let mut line = [zero; SIDE];
                    for column in 0..PIXELS {
                        line[column].1 = *images.get(rows[row] + columns[column] + run).unwrap_or(&zero.1);
                    }
                    halfway[row] = T::to_points(line);
                }
                for column in 0..SIDE {
                    for (row, own) in T::to_points(down(&halfway, column)).into_iter().enumerate() {
                        // SAFETY: the tile has `runs` vectors for each point.
                        unsafe { *points.get_unchecked_mut((row * SIDE + column) * runs + run) = own.1 };
                    }
                }
            }
        }
    }

    /// A pixel starts from the `bias`, or else from what it is.
    #[inline(always)]
    fn gather<S: Simd, const PIXELS: usize, T: Transform>(
        &self,
        simd: S,
        points: &[f32],
        bias: Option<&[f32]>,
        images: &mut [f32],
    ) {
        let (images, zero, runs) = (S::as_mut_simd_f32s(images).0, Lanes::zero(simd), self.shape[2] / S::F32_LANES);
        let mut halfway = [[zero; SIDE]; SIDE];
        for ([rows, columns], points) in self.windows(runs).zip(S::as_simd_f32s(points).0.chunks_exact(POINTS * runs)) {
            for run in 0..runs {
                for (row, halfway) in halfway.iter_mut().enumerate() {
                    let mut line = [zero; SIDE];
                    for (column, own) in line.iter_mut().enumerate() {
                        // SAFETY: as above.
                        own.1 = unsafe { *points.get_unchecked((row * SIDE + column) * runs + run) };
                    }
                    *halfway = T::to_pixels(line);
                }
                let bias = bias.map(|bias| S::as_simd_f32s(bias).0[run]);
                for (column, across) in columns.into_iter().enumerate().take(PIXELS) {
                    let line = T::to_pixels(down(&halfway, column));
                    for row in 0..PIXELS {
                        if let Some(pixel) = images.get_mut(rows[row] + across + run) {
                            *pixel = simd.add_f32s(bias.unwrap_or(*pixel), line[row].1);
                        }
                    }
                }
            }
        }
    }

    /// For each tile, the two parts of its pixels' places, in vectors of which a pixel has `runs`. Where a tile is outside its
    /// image, they are past the end of any buffer.
    #[inline(always)]
    fn windows(&self, runs: usize) -> impl Iterator<Item = [[usize; SIDE]; 2]> {
        const OUTSIDE: usize = usize::MAX / 4;
        let ([height, width, _], [down, across]) = (self.shape, self.grid);
        let (mut image, mut row, mut column) =
            (self.first / across / down, self.first / across % down, self.first % across);
        (0..self.count).map(move |_| {
            let (mut rows, mut columns) = ([OUTSIDE; SIDE], [OUTSIDE; SIDE]);
            for pixel in 0..SIDE {
                let (y, x) = (
                    (row * self.step + pixel).wrapping_sub(self.margin),
                    (column * self.step + pixel).wrapping_sub(self.margin),
                );
                rows[pixel] = if y < height { (image * height + y) * width * runs } else { OUTSIDE };
                columns[pixel] = if x < width { x * runs } else { OUTSIDE };
            }
            (image, row, column) = match (row + 1 < down, column + 1 < across) {
                (_, true) => (image, row, column + 1),
                (true, false) => (image, row + 1, 0),
                (false, false) => (image + 1, 0, 0),
            };
            [rows, columns]
        })
    }
}

#[inline(always)]
fn down<S: Simd>([a, b, c, d, e, f]: &[Line<S>; SIDE], column: usize) -> Line<S> {
    [a[column], b[column], c[column], d[column], e[column], f[column]]
}
