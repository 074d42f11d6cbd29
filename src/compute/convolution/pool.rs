//! The largest of each two by two square of images that are `[height, width, channels]`.

use multiversion::multiversion;

const LANES: usize = crate::compute::lanes::MOST_LANES;

/// The places of each square's first value in the images, in the order of the pooled pixels.
#[inline(always)]
fn corners(length: usize, [height, width, channels]: [usize; 3]) -> impl Iterator<Item = usize> {
    let (mut image, mut row, mut column) = (0, 0, 0);
    (0..length / (height * width * channels) * (height / 2) * (width / 2)).map(move |_| {
        let corner = ((image * height + row) * width + column) * channels;
        (image, row, column) = match (row + 3 < height, column + 3 < width) {
            (_, true) => (image, row, column + 2),
            (true, false) => (image, row + 2, 0),
            (false, false) => (image + 1, 0, 0),
        };
        corner
    })
}

/// Unless `winners` is empty, it gets which of its four each value was: the first of equals, as in PyTorch.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
pub fn pool(images: &[f32], shape: [usize; 3], pooled: &mut [f32], winners: &mut [u8]) {
    let ([_, width, channels], mut winners) = (shape, winners.as_chunks_mut::<LANES>().0.iter_mut());
    // Unlike `max`, this keeps a NaN, by which divergence shows.
    let larger = |a: f32, b: f32| if a > b || a.is_nan() { a } else { b };
    for (corner, pooled) in corners(images.len(), shape).zip(pooled.chunks_exact_mut(channels)) {
        let (upper, lower) =
            (images[corner..].as_chunks::<LANES>().0, images[corner + width * channels..].as_chunks::<LANES>().0);
        for (run, pooled) in pooled.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            let (a, b, c, d) =
                (&upper[run], &upper[channels / LANES + run], &lower[run], &lower[channels / LANES + run]);
            for lane in 0..LANES {
                pooled[lane] = larger(larger(a[lane], b[lane]), larger(c[lane], d[lane]));
            }
            let Some(winners) = winners.next() else { continue };
            for lane in 0..LANES {
                let is_past = |own: &[f32; LANES]| u32::from(own[lane] != pooled[lane]);
                winners[lane] = (is_past(a) + (is_past(a) & is_past(b)) + (is_past(a) & is_past(b) & is_past(c))) as u8;
            }
        }
    }
}

/// The gradient of the images. A last row or column that is in no square is left as it is.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
pub fn unpool(gradient: &[f32], winners: &[u8], shape: [usize; 3], images: &mut [f32]) {
    let ([_, width, channels], mut pooled) =
        (shape, gradient.as_chunks::<LANES>().0.iter().zip(winners.as_chunks::<LANES>().0));
    for corner in corners(images.len(), shape) {
        for (run, (gradient, winners)) in pooled.by_ref().take(channels / LANES).enumerate() {
            for (place, offset) in (0..).zip([0, 1, width, width + 1]) {
                let target = &mut images[corner + offset * channels..].as_chunks_mut::<LANES>().0[run];
                for lane in 0..LANES {
                    target[lane] = f32::from_bits(
                        gradient[lane].to_bits() & u32::from(u32::from(winners[lane]) == place).wrapping_neg(),
                    );
                }
            }
        }
    }
}
