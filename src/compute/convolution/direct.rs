//! A convolution as the product of an image's patches and the kernel, for any stride and any number of input channels.

use super::product::{Offsets, Product};
use super::{Gradients, Method, Sizes};

pub struct Direct {
    sizes: Sizes,
    padded_width: usize,
    /// Of each output pixel's patch in the padded image, and of a patch's values within it.
    corners: Offsets,
    taps: Offsets,
    /// Of each output pixel, of each output channel, and of each tap's row of the kernel.
    pixels: Offsets,
    channels: Offsets,
    kernel_rows: Offsets,
}

impl Direct {
    pub fn new(sizes: Sizes) -> Self {
        let Sizes { input: [_, width, inputs], output: [rows, columns, outputs], side, stride, padding } = sizes;
        let padded_width = width + 2 * padding;
        Self {
            corners: (0..rows * columns)
                .map(|at| (at / columns * padded_width + at % columns) * stride * inputs)
                .collect(),
            taps: (0..side).flat_map(|row| (row * padded_width * inputs..).take(side * inputs)).collect(),
            pixels: (0..rows * columns).map(|pixel| pixel * outputs).collect(),
            channels: (0..outputs).collect(),
            kernel_rows: (0..side * side * inputs).map(|tap| tap * outputs).collect(),
            padded_width,
            sizes,
        }
    }

    /// Each row of the image, within a padded one.
    fn within<'a>(&self, padded: &'a mut [f32]) -> impl Iterator<Item = &'a mut [f32]> {
        let Sizes { input: [height, width, inputs], padding, .. } = self.sizes;
        let rows = padded.chunks_mut(self.padded_width * inputs).skip(padding).take(height);
        rows.map(move |row| &mut row[padding * inputs..][..width * inputs])
    }

    /// The scratch space's border stays zero.
    fn padded<'a>(&self, image: &'a [f32], scratch: &'a mut [f32]) -> &'a [f32] {
        let Sizes { input: [_, width, inputs], padding, .. } = self.sizes;
        if padding == 0 {
            return image;
        }
        self.within(scratch).zip(image.chunks(width * inputs)).for_each(|(row, own)| row.copy_from_slice(own));
        scratch
    }
}

impl Method for Direct {
    fn scratch(&self) -> [usize; 2] {
        [(self.sizes.input[0] + 2 * self.sizes.padding) * self.padded_width * self.sizes.input[2]; 2]
    }

    fn forward(&self, image: &[f32], kernel: &[f32], bias: &[f32], output: &mut [f32], [scratch, _]: [&mut [f32]; 2]) {
        let (left, width) = ((self.padded(image, scratch), [self.corners.all(), self.taps.all()]), bias.len());
        Product { left, right: (kernel, width), width, start: Some(bias) }.write(output, self.pixels.all());
    }

    fn backward(&self, image: &[f32], gradient: &[f32], targets: Gradients, [scratch, sums]: [&mut [f32]; 2]) {
        let Sizes { input: [_, width, inputs], output: [.., outputs], side, .. } = self.sizes;
        if let Some(target) = targets.kernel {
            let left = (self.padded(image, scratch), [self.taps.all(), self.corners.all()]);
            Product { left, right: (gradient, outputs), width: outputs, start: None }
                .write(target, self.kernel_rows.all());
        }
        if let Some((target, kernel)) = targets.input {
            sums.fill(0.0);
            for (point, kernel) in kernel.chunks(outputs * inputs).enumerate() {
                let left = (gradient, [self.pixels.all(), self.channels.all()]);
                let shifted = &mut sums[(point / side * self.padded_width + point % side) * inputs..];
                Product { left, right: (kernel, inputs), width: inputs, start: None }
                    .write(shifted, self.corners.all());
            }
            target.chunks_mut(width * inputs).zip(self.within(sums)).for_each(|(row, own)| row.copy_from_slice(own));
        }
    }
}
