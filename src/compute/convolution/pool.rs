//! The largest of each two by two square of images that are `[height, width, channels]`.

use multiversion::multiversion;

use crate::compute::lanes::{LANES, Lanes, lanes, lanes_mut};

/// The places of each square's first value in the images, in the order of the pooled pixels.
#[inline(always)]
fn corners(length: usize, [height, width, channels]: [usize; 3]) -> impl Iterator<Item = usize> {
    let rows = (0..length)
        .step_by(height * width * channels)
        .flat_map(move |image| (0..height / 2).map(move |row| image + 2 * row * width * channels));
    rows.flat_map(move |row| (0..width / 2).map(move |column| row + 2 * column * channels))
}

/// Unless `winners` is empty, it gets which of its four each value was: the first of equals, as in PyTorch.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
pub fn pool(images: &[f32], shape: [usize; 3], pooled: &mut [f32], winners: &mut [u8]) {
    let ([_, width, channels], mut winners) = (shape, winners.as_chunks_mut::<LANES>().0.iter_mut());
    // Unlike `max`, this keeps a NaN, by which divergence shows.
    let larger = |a: f32, b: f32| if a > b || a.is_nan() { a } else { b };
    for (corner, pooled) in corners(images.len(), shape).zip(pooled.chunks_exact_mut(channels)) {
        let [upper, lower] = [corner, corner + width * channels]
            .map(|at| lanes(&images[at..][..2 * channels]).split_at(channels / LANES));
        for (run, pooled) in lanes_mut(pooled).iter_mut().enumerate() {
            let (a, b, c, d) = (upper.0[run], upper.1[run], lower.0[run], lower.1[run]);
            let best = a.with(b, larger).with(c.with(d, larger), larger);
            *pooled = best;
            if let Some(winners) = winners.next() {
                for (lane, winner) in winners.iter_mut().enumerate() {
                    let is_past = |own: Lanes| u32::from(own.0[lane] != best.0[lane]);
                    *winner = (is_past(a) + (is_past(a) & is_past(b)) + (is_past(a) & is_past(b) & is_past(c))) as u8;
                }
            }
        }
    }
}

/// The gradient of the images. A last row or column that is in no square is left as it is.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
pub fn unpool(gradient: &[f32], winners: &[u8], shape: [usize; 3], images: &mut [f32]) {
    let [_, width, channels] = shape;
    for (corner, (gradient, winners)) in
        corners(images.len(), shape).zip(gradient.chunks_exact(channels).zip(winners.chunks_exact(channels)))
    {
        for (place, offset) in (0..).zip([0, 1, width, width + 1]) {
            let targets = lanes_mut(&mut images[corner + offset * channels..][..channels]);
            for (target, (gradient, winners)) in
                targets.iter_mut().zip(lanes(gradient).iter().zip(winners.as_chunks::<LANES>().0))
            {
                let mut own = *gradient;
                for (own, winner) in own.0.iter_mut().zip(winners) {
                    *own = f32::from_bits(own.to_bits() & u32::from(u32::from(*winner) == place).wrapping_neg());
                }
                *target = own;
            }
        }
    }
}
