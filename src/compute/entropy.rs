//! The cross-entropy of a vocabulary's scores. On a CPU it reads them once each way, and makes only their gradient.

use multiversion::multiversion;
use tch::{Reduction, Tensor};

use super::gradient::differentiable;
use super::host::{for_each_chunk, has_own_kernels, host_bytes, host_slice, host_values};
use super::lanes::{MOST_LANES, exponential};

/// Shorter rows stay in cache through all of libtorch's passes.
const LEAST_CLASSES: i64 = 1024;
/// Terms that are added up in fp32.
const RUN: usize = 64 * MOST_LANES;

/// A row's share for a score is `e^(score - largest) / sum`.
#[derive(Clone, Copy, Default)]
struct Softmax {
    largest: f32,
    sum: f32,
}

/// Of each row of `[positions, classes]`, against its target.
pub fn cross_entropy(scores: &Tensor, targets: &Tensor) -> Tensor {
    if !has_own_kernels(scores) || scores.size()[1] < LEAST_CLASSES {
        return scores.cross_entropy_loss(targets, None::<Tensor>, Reduction::None, -100, 0.0);
    }
    let (classes, targets) = (scores.size()[1] as usize, targets.contiguous());
    differentiable(scores, false, |scores| {
        let scores = scores.contiguous();
        let (all, mut softmaxes) = (host_slice(&scores), vec![Softmax::default(); targets.numel()]);
        for_each_chunk(&mut softmaxes, 1, |row, own| own[0] = softmax_of(&all[row * classes..][..classes]));
        let targets: Vec<i64> = bytemuck::cast_slice(host_bytes(&targets)).to_vec();
        let rows = all.chunks(classes).zip(&softmaxes).zip(&targets);
        let losses =
            Vec::from_iter(rows.map(|((row, own), &target)| own.largest - row[target as usize] + own.sum.ln()));
        let backward = move |weights: &Tensor| {
            let (weights, mut gradient) = (weights.contiguous(), scores.empty_like());
            let (weights, all) = (host_slice(&weights), host_slice(&scores));
            for_each_chunk(host_values(&mut gradient), classes, |start, slopes| {
                let row = start / classes;
                weighted_shares(&all[start..], softmaxes[row], weights[row], slopes);
                slopes[targets[row] as usize] -= weights[row];
            });
            Some(gradient)
        };
        (Tensor::from_slice(&losses), backward)
    })
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn softmax_of(scores: &[f32]) -> Softmax {
    let larger = |largest: f32, score: f32| if score > largest { score } else { largest };
    let largest = by_lanes(scores, f32::MIN, larger).into_iter().fold(f32::MIN, larger);
    let mut sum = 0.0;
    for run in scores.chunks(RUN) {
        sum += f64::from(by_lanes(run, 0.0, |sum, score| sum + exponential(score - largest)).iter().sum::<f32>());
    }
    Softmax { largest, sum: sum as f32 }
}

/// Folds every value into one of several totals, which the processor keeps side by side.
#[inline(always)]
fn by_lanes(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; MOST_LANES] {
    let ((whole, rest), mut lanes) = (values.as_chunks::<MOST_LANES>(), [start; MOST_LANES]);
    for values in whole {
        for lane in 0..MOST_LANES {
            lanes[lane] = fold(lanes[lane], values[lane]);
        }
    }
    lanes.iter_mut().zip(rest).for_each(|(lane, value)| *lane = fold(*lane, *value));
    lanes
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn weighted_shares(scores: &[f32], softmax: Softmax, weight: f32, shares: &mut [f32]) {
    let scale = weight / softmax.sum;
    for (share, score) in shares.iter_mut().zip(scores) {
        *share = exponential(score - softmax.largest) * scale;
    }
}

#[cfg(test)]
mod tests {
    use tch::Kind;
    use tch::kind::{FLOAT_CPU, INT64_CPU};

    use super::*;
    use crate::compute::backward;

    /// In fp64, the same call goes to libtorch.
    #[test]
    fn losses_and_gradients_equal_libtorchs_and_a_score_that_is_not_finite_shows() {
        let (scores, targets) = (Tensor::randn([9, 3001], FLOAT_CPU) * 8 - 200, Tensor::arange(9, INT64_CPU) * 375);
        let weights = Tensor::randn([9], FLOAT_CPU);
        let [own, plain] = [Kind::Float, Kind::Double].map(|kind| {
            let scores = scores.to_kind(kind).detach().set_requires_grad(true);
            let losses = cross_entropy(&scores, &targets);
            backward(&losses, &weights.to_kind(kind));
            Tensor::cat(&[losses.unsqueeze(1), scores.grad()], 1).to_kind(Kind::Double)
        });
        assert!(own.allclose(&plain, 1e-5, 1e-6, false), "{}", (own - plain).abs().max());
        for (row, fault) in [f64::NAN, f64::INFINITY].into_iter().enumerate() {
            drop(scores.get(row as i64).get(3000).fill_(fault));
        }
        assert!(cross_entropy(&scores, &targets).isnan().equal(&Tensor::arange(9, INT64_CPU).lt(2)));
    }
}
