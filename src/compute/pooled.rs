//! A max-pool on a CPU, and the backward pass of the convolution before it.
//!
//! The gradient that leaves a pool is at least three quarters zeros, and more after ReLU and dropout. libtorch would
//! write out the zeros and multiply them all; this visits the rest alone.

use std::sync::Mutex;

use multiversion::multiversion;
use tch::Tensor;

use super::host::{download, for_each_chunk, host_slice, host_values};
use super::libtorch::parallel_for;

/// The input channels must be a multiple of this.
pub const LANES: usize = 16;

type Lanes = [f32; LANES];

#[derive(Clone, Copy)]
struct Sizes {
    width: usize,
    /// The input channels, in lanes.
    depth: usize,
    kernel: [usize; 2],
    outputs: usize,
    pooled_width: usize,
}

/// The largest of each two by two square of `[images, channels, height, width]`, for a pass with no way back. libtorch
/// would also write down where each was.
pub fn max_pool(input: &Tensor) -> Tensor {
    let input = input.permute([0, 2, 3, 1]).contiguous();
    let (images, height, width, channels) = input.size4().expect("images have four dimensions");
    let mut pooled = Tensor::empty([images, height / 2, width / 2, channels], (input.kind(), input.device()));
    let (values, sizes) = (host_slice(&input), [width as usize, channels as usize]);
    let (each, each_pooled) = (values.len() / images as usize, pooled.numel() / images as usize);
    for_each_chunk(host_values(&mut pooled), each_pooled, |at, pooled| {
        pool_image(&values[at / each_pooled * each..], sizes, pooled)
    });
    pooled.permute([0, 3, 1, 2])
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn pool_image(image: &[f32], sizes: [usize; 2], pooled: &mut [f32]) {
    let ([width, channels], mut upright) = (sizes, vec![0.0; sizes[0] * sizes[1]]);
    // Unlike `max`, this keeps a NaN, by which divergence shows.
    let larger = |a: f32, b: f32| if a > b || a.is_nan() { a } else { b };
    for (pooled, rows) in pooled.chunks_mut(width / 2 * channels).zip(image.chunks(2 * width * channels)) {
        let (upper, lower) = rows.split_at(width * channels);
        upright.iter_mut().zip(upper.iter().zip(lower)).for_each(|(own, (&a, &b))| *own = larger(a, b));
        for (pooled, pair) in pooled.chunks_exact_mut(channels).zip(upright.chunks_exact(2 * channels)) {
            let (left, right) = pair.split_at(channels);
            pooled.iter_mut().zip(left.iter().zip(right)).for_each(|(own, (&a, &b))| *own = larger(a, b));
        }
    }
}

/// The gradients of `input`, `[images, channels, height, width]`, and of `weight`, for a stride of one and no padding.
/// `gradient` is that of the pool's output, and `winners` are the indices that the pool gave with it.
pub fn pooled_convolution_backward(
    input: &Tensor,
    weight: &Tensor,
    gradient: &Tensor,
    winners: &Tensor,
) -> [Tensor; 2] {
    let [mut input, mut weight, mut gradient] =
        [input, weight, gradient].map(|tensor| tensor.permute([0, 2, 3, 1]).contiguous());
    let winners: Vec<i32> = download(&winners.permute([0, 2, 3, 1]));
    let size = |tensor: &Tensor, dimension: usize| tensor.size()[dimension] as usize;
    let sizes = Sizes {
        width: size(&input, 2),
        depth: size(&input, 3) / LANES,
        kernel: [size(&weight, 1), size(&weight, 2)],
        outputs: size(&weight, 0),
        pooled_width: size(&gradient, 2),
    };
    let images = size(&input, 0);
    let (image_lanes, pooled_values) = (input.numel() / images / LANES, gradient.numel() / images);

    // Each thread takes some of the images, and sums a weight gradient of its own.
    let each = images.div_ceil(tch::get_num_threads() as usize);
    let mut input_gradient = input.zeros_like();
    let mut weight_gradients: Vec<Tensor> = (0..images.div_ceil(each)).map(|_| weight.zeros_like()).collect();
    let targets = lanes(&mut input_gradient).chunks_mut(each * image_lanes).zip(weight_gradients.iter_mut().map(lanes));
    let targets: Vec<Mutex<_>> = targets.map(Mutex::new).collect();
    let (input, weight, gradient) = (&*lanes(&mut input), &*lanes(&mut weight), &*host_values(&mut gradient));
    parallel_for(targets.len(), |part| {
        let (input_gradients, weight_gradient) = &mut *targets[part].lock().expect("each part has one thread");
        for (input_gradient, image) in input_gradients.chunks_mut(image_lanes).zip(part * each..) {
            let (input, pooled) = (&input[image * image_lanes..], image * pooled_values..(image + 1) * pooled_values);
            add_image(
                sizes,
                [input, weight],
                &gradient[pooled.clone()],
                &winners[pooled],
                input_gradient,
                weight_gradient,
            );
        }
    });
    let weight_gradient = weight_gradients.into_iter().reduce(|sum, part| sum + part).expect("there is an image");
    [input_gradient, weight_gradient].map(|tensor| tensor.permute([0, 3, 1, 2]))
}

fn lanes(tensor: &mut Tensor) -> &mut [Lanes] {
    host_values(tensor).as_chunks_mut().0
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn add_image(
    sizes: Sizes,
    factors: [&[Lanes]; 2],
    gradient: &[f32],
    winners: &[i32],
    input_gradient: &mut [Lanes],
    weight_gradient: &mut [Lanes],
) {
    let (Sizes { width, depth, kernel: [kernel_height, kernel_width], outputs, pooled_width }, [input, weight]) =
        (sizes, factors);
    let (run, convolved_width) = (kernel_width * depth, (width - kernel_width + 1) as u32);
    let mut found = vec![(0.0, 0); pooled_width + 1];
    // One row of the pool at a time, so that the input rows under it stay in the first cache.
    for (gradient, winners) in gradient.chunks(pooled_width * outputs).zip(winners.chunks(pooled_width * outputs)) {
        for output in 0..outputs {
            // Which gradients are zero cannot be predicted, so they are sifted without a branch.
            let mut count = 0;
            for at in (output..gradient.len()).step_by(outputs) {
                found[count] = (gradient[at], winners[at] as u32);
                count += usize::from(gradient[at] != 0.0);
            }
            for &(scale, winner) in &found[..count] {
                let corner = (winner / convolved_width) as usize * width + (winner % convolved_width) as usize;
                for row in 0..kernel_height {
                    let (pixels, taps) = ((corner + row * width) * depth, (output * kernel_height + row) * run);
                    add_scaled(&mut weight_gradient[taps..][..run], &input[pixels..][..run], scale);
                    add_scaled(&mut input_gradient[pixels..][..run], &weight[taps..][..run], scale);
                }
            }
        }
    }
}

#[inline(always)]
fn add_scaled(target: &mut [Lanes], other: &[Lanes], scale: f32) {
    for (target, other) in target.iter_mut().zip(other) {
        *target = std::array::from_fn(|lane| target[lane] + scale * other[lane]);
    }
}
