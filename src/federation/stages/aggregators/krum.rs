//! Krum and multi-Krum (Blanchard et al., 2017, arXiv:1703.02757): the uplinks that lie closest to their neighbours.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::{Aggregator, ascending, distances, indices};

/// The update that lies closest to its neighbours.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Krum {}

impl Aggregator for Krum {
    fn combine(&self, uplinks: &Tensor, attackers: usize) -> Tensor {
        uplinks.get(ranking(&distances(uplinks), attackers)[0] as i64).copy()
    }

    fn least_cohort(&self, attackers: usize) -> usize {
        2 * attackers + 3
    }
}

/// The mean of the updates that lie closest to their neighbours.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MultiKrum {
    /// How many of the best to average. If not given, all but as many as there are attackers.
    keep: Option<NonZeroU32>,
}

impl Aggregator for MultiKrum {
    fn combine(&self, uplinks: &Tensor, attackers: usize) -> Tensor {
        let mut best = ranking(&distances(uplinks), attackers);
        best.truncate(self.keep.map_or(usize::MAX, |keep| keep.get() as usize).min(best.len() - attackers));
        let mut weights = uplinks.select(1, 0).zeros_like();
        uplinks.tr().mv(&weights.index_fill_(0, &indices(&best), 1.0 / best.len() as f64))
    }

    fn least_cohort(&self, attackers: usize) -> usize {
        Krum {}.least_cohort(attackers).max(attackers + self.keep.map_or(0, |keep| keep.get() as usize))
    }
}

/// The uplinks from the best, by the sum of the squared distances to their `count - attackers - 2` nearest others.
pub fn ranking(distances: &[Vec<f64>], attackers: usize) -> Vec<usize> {
    let neighbours = distances.len().saturating_sub(attackers + 2).max(1);
    // The nearest of all is the uplink itself.
    let score = |own: &Vec<f64>| ascending(own).into_iter().take(1 + neighbours).map(|other| own[other]).sum();
    ascending(&Vec::from_iter(distances.iter().map(score)))
}
