//! The point with the least sum of distances to the uplinks, by Weiszfeld's iteration, smoothed as in Pillutla et al.
//! (2019, arXiv:1912.13445).

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::sorted::Median;
use super::{Aggregator, ascending, distances_from};

/// Both are shares of the median distance, so that the result scales with the uplinks.
const SMOOTHING: f64 = 1e-6;
const LEAST_MOVE: f64 = 1e-4;

/// The point with the least sum of distances to the updates.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GeometricMedian {
    /// Of Weiszfeld's rule, at most.
    iterations: NonZeroUsize,
}

impl Default for GeometricMedian {
    fn default() -> Self {
        Self { iterations: NonZeroUsize::new(100).expect("a hundred is not zero") }
    }
}

impl Aggregator for GeometricMedian {
    fn combine(&self, uplinks: &Tensor, attackers: usize) -> Tensor {
        // From the mean, one far uplink would take many iterations to shake off.
        let mut point = Median::default().combine(uplinks, attackers);
        for _ in 0..self.iterations.get() {
            let distances: Vec<f64> = distances_from(&point, uplinks).into_iter().map(f64::sqrt).collect();
            let scale = distances[ascending(&distances)[distances.len() / 2]];
            if !scale.is_normal() {
                break;
            }
            let pulls = || distances.iter().map(|distance| 1.0 / distance.max(SMOOTHING * scale));
            let total: f64 = pulls().sum();
            let next = uplinks.tr().mv(&Tensor::from_slice(&Vec::from_iter(pulls().map(|pull| (pull / total) as f32))));
            if std::mem::replace(&mut point, next).dist(&point).double_value(&[])
                < LEAST_MOVE * distances.iter().copied().fold(scale, f64::min)
            {
                break;
            }
        }
        point
    }
}
