//! Winograd's minimal filtering (Lavin and Gray, 2016) on tiles of six by six, which needs a quarter of the multiplications
//! for a kernel of three, and a third for one of five. The backward pass applies each step's transpose.

use tch::Tensor;

use super::product::{Offsets, Product};
use super::tiles::{self, A, B, POINTS, SIDE, Tiles};
use super::{Gradients, Method, Sizes};
use crate::compute::lanes::MOST_LANES;

/// Tiles that are transformed together. Their points stay in the second cache.
const BLOCK: usize = 24;
/// To transform a kernel costs about as much as to multiply it with this many tiles.
const TILES_FOR_A_KERNEL: usize = 24;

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
        (stride == 1 && [3, 5].contains(&side) && inputs.is_multiple_of(MOST_LANES) && pays).then(|| Self {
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
            tiles::spread_inputs(&on_input, images, spread);
            let [input_rows, output_rows] = self.blocks.each_ref().map(|own| own.first(on_input.count));
            for (point, kernel) in kernel.chunks(inputs * outputs).enumerate() {
                let left = (&spread[point * inputs..], [input_rows, self.channels[0].all()]);
                Product { left, right: (kernel, outputs), width: outputs, start: Some(&self.zeros) }
                    .write(&mut mixed[point * outputs..], output_rows);
            }
            tiles::gather_outputs(&on_output, mixed, bias, output);
        }
    }

    fn backward(&self, images: &[f32], gradient: &[f32], mut targets: Gradients, [spread, mixed]: [&mut [f32]; 2]) {
        let (inputs, outputs) = (self.sizes.input[2], self.sizes.output[2]);
        targets.input.iter_mut().for_each(|(target, _)| target.fill(0.0));
        for [on_input, on_output] in self.blocks(images) {
            tiles::spread_outputs(&on_output, gradient, mixed);
            let [input_rows, output_rows] = self.blocks.each_ref().map(|own| own.first(on_input.count));
            if let Some(target) = &mut targets.kernel {
                tiles::spread_inputs(&on_input, images, spread);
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
                tiles::gather_inputs(&on_input, spread, target);
            }
        }
    }
}
