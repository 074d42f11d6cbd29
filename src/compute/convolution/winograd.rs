//! Winograd's minimal filtering (Lavin and Gray, 2016) on tiles of six by six, which needs a quarter of the multiplications
//! for a kernel of three, and a third for one of five. The backward pass applies each step's transpose.
//!
//! A tile is evaluated at 0, ±A, ±B and infinity. Reciprocal points lose fewer digits than the paper's 1 and 2.

use std::f32::consts::{FRAC_1_SQRT_2 as A, SQRT_2 as B};

use multiversion::multiversion;
use tch::Tensor;

use super::product::{Offsets, Product};
use super::{Gradients, Method, Sizes};
use crate::compute::lanes::{LANES, Lanes, lanes, lanes_mut};

const SIDE: usize = 6;
const POINTS: usize = SIDE * SIDE;
/// Tiles that are transformed together. Their points stay in the second cache.
const BLOCK: usize = 24;
/// To transform a kernel costs about as much as to multiply it with this many tiles.
const TILES_FOR_A_KERNEL: usize = 24;

type Line = [Lanes; SIDE];

pub struct Winograd {
    sizes: Sizes,
    /// An image's, down and across.
    tiles: [usize; 2],
    /// For the inputs and for the outputs: of each tile's points in a block, and of each channel.
    blocks: [Offsets; 2],
    channels: [Offsets; 2],
    kernel_rows: Offsets,
    zeros: Vec<f32>,
}

impl Winograd {
    /// `None` unless it pays for this many images.
    pub fn new(sizes: Sizes, images: usize) -> Option<Self> {
        let Sizes { input: [.., inputs], output: [rows, columns, outputs], side, stride, .. } = sizes;
        let tiles = [rows, columns].map(|length| length.div_ceil((SIDE + 1).saturating_sub(side).max(1)));
        let pays = 3 * POINTS * (images * tiles[0] * tiles[1] + TILES_FOR_A_KERNEL)
            < 2 * images * rows * columns * side * side;
        (stride == 1 && [3, 5].contains(&side) && inputs.is_multiple_of(LANES) && pays).then(|| Self {
            sizes,
            tiles,
            blocks: [inputs, outputs].map(|width| (0..BLOCK).map(|tile| tile * POINTS * width).collect()),
            channels: [inputs, outputs].map(|width| (0..width).collect()),
            kernel_rows: (0..inputs).map(|input| input * outputs).collect(),
            zeros: vec![0.0; inputs.max(outputs)],
        })
    }

    /// Each block of these images' tiles, as they lie on the input and on the output.
    fn blocks(&self, images: &[f32]) -> impl Iterator<Item = [Tiles; 2]> {
        let Sizes { input, output, side, padding, .. } = self.sizes;
        let (count, step) =
            (images.len() / input.iter().product::<usize>() * self.tiles[0] * self.tiles[1], SIDE + 1 - side);
        let each = count.div_ceil(count.div_ceil(BLOCK)).next_multiple_of(SIDE).min(BLOCK);
        (0..count).step_by(each).map(move |first| {
            let on = |shape, margin, side| Tiles {
                first,
                count: each.min(count - first),
                grid: self.tiles,
                step,
                shape,
                margin,
                side,
            };
            [on(input, padding, SIDE), on(output, 0, step)]
        })
    }
}

impl Method for Winograd {
    fn images_at_a_time(&self) -> usize {
        (4 * BLOCK).div_ceil(self.tiles[0] * self.tiles[1])
    }

    fn scratch(&self) -> [usize; 2] {
        [self.sizes.input[2], self.sizes.output[2]].map(|channels| BLOCK * POINTS * channels)
    }

    fn kernel_transform(&self) -> Option<Tensor> {
        let (side, points) = (self.sizes.side, [0.0, A, -A, B, -B].map(f64::from));
        let weight = |point: usize, tap: usize| match points.get(point) {
            Some(at) => {
                at.powi(tap as i32)
                    / points.iter().filter(|other| *other != at).map(|other| at - other).product::<f64>()
            }
            None => f64::from(tap == side - 1),
        };
        let of_point = |point: usize| {
            (0..side * side)
                .map(move |tap| (weight(point / SIDE, tap / side) * weight(point % SIDE, tap % side)) as f32)
        };
        Some(Tensor::from_slice(&Vec::from_iter((0..POINTS).flat_map(of_point))).view([1, POINTS as i64, -1]))
    }

    fn forward(
        &self,
        images: &[f32],
        kernel: &[f32],
        bias: &[f32],
        output: &mut [f32],
        [spread, mixed]: [&mut [f32]; 2],
    ) {
        let (inputs, outputs) = (self.sizes.input[2], self.sizes.output[2]);
        for [on_input, on_output] in self.blocks(images) {
            spread_inputs(&on_input, lanes(images), lanes_mut(spread));
            let [input_rows, output_rows] = self.blocks.each_ref().map(|own| own.first(on_input.count));
            for (point, kernel) in kernel.chunks(inputs * outputs).enumerate() {
                let left = (&spread[point * inputs..], [input_rows, self.channels[0].all()]);
                Product { left, right: (kernel, outputs), width: outputs, start: Some(&self.zeros) }
                    .write(&mut mixed[point * outputs..], output_rows);
            }
            gather_outputs(&on_output, lanes(mixed), lanes(bias), lanes_mut(output));
        }
    }

    fn backward(&self, images: &[f32], gradient: &[f32], mut targets: Gradients, [spread, mixed]: [&mut [f32]; 2]) {
        let (inputs, outputs) = (self.sizes.input[2], self.sizes.output[2]);
        targets.input.iter_mut().for_each(|(target, _)| target.fill(0.0));
        for [on_input, on_output] in self.blocks(images) {
            spread_outputs(&on_output, lanes(gradient), lanes_mut(mixed));
            let [input_rows, output_rows] = self.blocks.each_ref().map(|own| own.first(on_input.count));
            if let Some(target) = &mut targets.kernel {
                spread_inputs(&on_input, lanes(images), lanes_mut(spread));
                for (point, target) in target.chunks_mut(inputs * outputs).enumerate() {
                    let (left, right) = (
                        (&spread[point * inputs..], [self.channels[0].all(), input_rows]),
                        (&mixed[point * outputs..], POINTS * outputs),
                    );
                    Product { left, right, width: outputs, start: None }.write(target, self.kernel_rows.all());
                }
            }
            if let Some((target, kernel)) = &mut targets.input {
                for (point, kernel) in kernel.chunks(outputs * inputs).enumerate() {
                    let left = (&mixed[point * outputs..], [output_rows, self.channels[1].all()]);
                    Product { left, right: (kernel, inputs), width: inputs, start: Some(&self.zeros) }
                        .write(&mut spread[point * inputs..], input_rows);
                }
                gather_inputs(&on_input, lanes(spread), lanes_mut(target));
            }
        }
    }
}

/// A run of tiles, which goes on from one image to the next. Their points are `[tiles, points, channels]`.
struct Tiles {
    first: usize,
    count: usize,
    /// An image's tiles, and the pixels from one to the next.
    grid: [usize; 2],
    step: usize,
    shape: [usize; 3],
    /// How far before an image's corner its first tile starts.
    margin: usize,
    side: usize,
}

/// A tile's place in the images, for one run of [`LANES`] channels.
struct Window {
    /// The parts of each pixel's place. Where the tile is outside its image, they are past the end of any buffer.
    rows: [usize; SIDE],
    columns: [usize; SIDE],
    /// The place of its first point, and the distance to the next.
    points: [usize; 2],
    run: usize,
}

impl Tiles {
    #[inline(always)]
    fn each(&self, mut visit: impl FnMut(&Window)) {
        const OUTSIDE: usize = usize::MAX / 4;
        let ([height, width, channels], [down, across]) = (self.shape, self.grid);
        let (runs, mut at) =
            (channels / LANES, [self.first / across / down, self.first / across % down, self.first % across]);
        for tile in 0..self.count {
            let mut window = Window {
                rows: [OUTSIDE; SIDE],
                columns: [OUTSIDE; SIDE],
                points: [tile * POINTS * runs, runs],
                run: 0,
            };
            for pixel in 0..self.side {
                let (row, column) = (
                    (at[1] * self.step + pixel).wrapping_sub(self.margin),
                    (at[2] * self.step + pixel).wrapping_sub(self.margin),
                );
                window.rows[pixel] = if row < height { (at[0] * height + row) * width * runs } else { OUTSIDE };
                window.columns[pixel] = if column < width { column * runs } else { OUTSIDE };
            }
            for run in 0..runs {
                window.run = run;
                visit(&window);
            }
            at = match at {
                [image, row, column] if column + 1 < across => [image, row, column + 1],
                [image, row, _] if row + 1 < down => [image, row + 1, 0],
                [image, ..] => [image + 1, 0, 0],
            };
        }
    }
}

impl Window {
    #[inline(always)]
    fn pixel(&self, row: usize, column: usize) -> usize {
        self.rows[row] + self.columns[column] + self.run
    }

    #[inline(always)]
    fn point(&self, row: usize, column: usize) -> usize {
        self.points[0] + (row * SIDE + column) * self.points[1] + self.run
    }
}

/// Applies `along` to each of the first `lengths[0]` rows of a square, and then to each column. Of what that gives, the first
/// `lengths[1]` rows and columns are kept.
#[inline(always)]
fn transform(
    lengths: [usize; 2],
    read: impl Fn(usize, usize) -> Lanes,
    along: impl Fn(Line) -> Line,
    mut write: impl FnMut(usize, usize, Lanes),
) {
    let mut halfway = [[Lanes::ZERO; SIDE]; SIDE];
    for (row, halfway) in halfway.iter_mut().enumerate().take(lengths[0]) {
        let mut line = [Lanes::ZERO; SIDE];
        for (column, own) in line.iter_mut().enumerate().take(lengths[0]) {
            *own = read(row, column);
        }
        *halfway = along(line);
    }
    for column in 0..lengths[1] {
        let [a, b, c, d, e, f] = &halfway;
        let line = along([a[column], b[column], c[column], d[column], e[column], f[column]]);
        for (row, own) in line.iter().enumerate().take(lengths[1]) {
            write(row, column, *own);
        }
    }
}

#[multiversion(targets("x86_64+avx512f+fma", "x86_64+avx2+fma"))]
fn spread_inputs(tiles: &Tiles, images: &[Lanes], points: &mut [Lanes]) {
    tiles.each(
        #[inline(always)]
        |window| {
            transform(
                [SIDE; 2],
                #[inline(always)]
                |row, column| *images.get(window.pixel(row, column)).unwrap_or(&Lanes::ZERO),
                #[inline(always)]
                |d| {
                    let (even_a, odd_a, even_b, odd_b) =
                        (d[4].plus(-2.0, d[2]), d[3].plus(-2.0, d[1]), d[4].plus(-0.5, d[2]), d[3].plus(-0.5, d[1]));
                    let (zero, infinity) = ((d[0] + d[4]).plus(-2.5, d[2]), (d[1] + d[5]).plus(-2.5, d[3]));
                    [
                        zero,
                        even_a.plus(A, odd_a),
                        even_a.plus(-A, odd_a),
                        even_b.plus(B, odd_b),
                        even_b.plus(-B, odd_b),
                        infinity,
                    ]
                },
                #[inline(always)]
                |row, column, value| points[window.point(row, column)] = value,
            );
        },
    );
}

/// The transpose of [`spread_inputs`]. It adds to the images.
#[multiversion(targets("x86_64+avx512f+fma", "x86_64+avx2+fma"))]
fn gather_inputs(tiles: &Tiles, points: &[Lanes], images: &mut [Lanes]) {
    tiles.each(
        #[inline(always)]
        |window| {
            transform(
                [SIDE; 2],
                #[inline(always)]
                |row, column| points[window.point(row, column)],
                #[inline(always)]
                |v| {
                    let (even_a, odd_a, even_b, odd_b) = (v[1] + v[2], v[1] - v[2], v[3] + v[4], v[3] - v[4]);
                    let (first, second) = (
                        v[5].plus(-2.0 * A, odd_a).plus(-0.5 * B, odd_b),
                        (v[0] * -2.5).plus(-2.0, even_a).plus(-0.5, even_b),
                    );
                    [v[0], first, second, (v[5] * -2.5).plus(A, odd_a).plus(B, odd_b), v[0] + even_a + even_b, v[5]]
                },
                #[inline(always)]
                |row, column, value| {
                    if let Some(pixel) = images.get_mut(window.pixel(row, column)) {
                        *pixel = *pixel + value;
                    }
                },
            );
        },
    );
}

#[multiversion(targets("x86_64+avx512f+fma", "x86_64+avx2+fma"))]
fn gather_outputs(tiles: &Tiles, points: &[Lanes], bias: &[Lanes], images: &mut [Lanes]) {
    if tiles.side == 2 { gather::<2>(tiles, points, bias, images) } else { gather::<4>(tiles, points, bias, images) }
}

#[inline(always)]
fn gather<const OUTPUTS: usize>(tiles: &Tiles, points: &[Lanes], bias: &[Lanes], images: &mut [Lanes]) {
    tiles.each(
        #[inline(always)]
        |window| {
            transform(
                [SIDE, OUTPUTS],
                #[inline(always)]
                |row, column| points[window.point(row, column)],
                #[inline(always)]
                |m| {
                    let (even_a, odd_a, even_b, odd_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
                    let second = if OUTPUTS == 2 { m[5].plus(A, odd_a) } else { odd_a * A }.plus(B, odd_b);
                    let fourth = m[5].plus(0.5 * A, odd_a).plus(2.0 * B, odd_b);
                    [m[0] + even_a + even_b, second, (even_a * 0.5).plus(2.0, even_b), fourth, Lanes::ZERO, Lanes::ZERO]
                },
                #[inline(always)]
                |row, column, value| {
                    if let Some(pixel) = images.get_mut(window.pixel(row, column)) {
                        *pixel = value + bias[window.run];
                    }
                },
            );
        },
    );
}

/// The transpose of [`gather_outputs`].
#[multiversion(targets("x86_64+avx512f+fma", "x86_64+avx2+fma"))]
fn spread_outputs(tiles: &Tiles, images: &[Lanes], points: &mut [Lanes]) {
    if tiles.side == 2 { spread::<2>(tiles, images, points) } else { spread::<4>(tiles, images, points) }
}

#[inline(always)]
fn spread<const OUTPUTS: usize>(tiles: &Tiles, images: &[Lanes], points: &mut [Lanes]) {
    tiles.each(
        #[inline(always)]
        |window| {
            transform(
                [OUTPUTS, SIDE],
                #[inline(always)]
                |row, column| *images.get(window.pixel(row, column)).unwrap_or(&Lanes::ZERO),
                #[inline(always)]
                |y| {
                    let (even_a, odd_a, even_b, odd_b) =
                        (y[0].plus(0.5, y[2]), y[1].plus(0.5, y[3]), y[0].plus(2.0, y[2]), y[1].plus(2.0, y[3]));
                    [
                        y[0],
                        even_a.plus(A, odd_a),
                        even_a.plus(-A, odd_a),
                        even_b.plus(B, odd_b),
                        even_b.plus(-B, odd_b),
                        y[OUTPUTS - 1],
                    ]
                },
                #[inline(always)]
                |row, column, value| points[window.point(row, column)] = value,
            );
        },
    );
}
