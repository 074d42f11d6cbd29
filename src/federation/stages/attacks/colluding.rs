//! Attackers that read the statistics of each coordinate.

use rand::distr::StandardUniform;
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::{Attack, Reach};
use crate::compute::random_vector;
use crate::federation::stages::aggregators::indices;
use crate::settings::NonNegative;

/// Each value lies just past the cohort's range, on the side against its sum (Fang et al., 2020, arXiv:1911.11815).
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Trim {}

impl Attack for Trim {
    fn reach(&self) -> Reach {
        Reach::Cohort
    }

    fn forge(&self, uplinks: &Tensor, attackers: &[usize], random: &mut ChaCha8Rng) {
        let direction = uplinks.sum_dim_intlist(0, false, None).sign();
        let extreme =
            uplinks.amin([0], false).where_self(&direction.gt(0.0), &uplinks.amax([0], false)) * direction.abs();
        let is_with_the_sum = (&extreme * direction).gt(0.0);
        for &place in attackers {
            let factor = random_vector(extreme.numel(), StandardUniform, random) + 1.0;
            uplinks.get(place as i64).copy_(&(&extreme / &factor).where_self(&is_with_the_sum, &(&extreme * factor)));
        }
    }
}

/// "A little is enough" (Baruch et al., 2019, arXiv:1902.06156): the honest mean, less `z` deviations.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Alie {
    /// If not given, the largest that leaves enough honest values further out for a majority.
    z: Option<f64>,
}

impl Attack for Alie {
    fn reach(&self) -> Reach {
        Reach::Cohort
    }

    fn forge(&self, uplinks: &Tensor, attackers: &[usize], _: &mut ChaCha8Rng) {
        let (honest, count) = (honest(uplinks, attackers), uplinks.size()[0] as usize);
        let supporters = (count / 2 + 1).saturating_sub(attackers.len()).max(1);
        let z = self.z.unwrap_or_else(|| {
            Tensor::from(1.0 - supporters as f64 / count as f64).special_ndtri().double_value(&[]).max(0.0)
        });
        let mean = honest.mean_dim(0, false, None);
        let variance = (&honest - &mean).square_().sum_dim_intlist(0, false, None) / (honest.size()[0] - 1).max(1);
        send(uplinks, attackers, &(mean - variance.sqrt() * z));
    }
}

/// Inner-product manipulation (Xie et al., 2019, arXiv:1903.03936): the honest mean, times `-epsilon`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct InnerProduct {
    /// On the opposite of the honest mean.
    epsilon: NonNegative,
}

impl Default for InnerProduct {
    fn default() -> Self {
        Self { epsilon: NonNegative(0.1) }
    }
}

impl Attack for InnerProduct {
    fn reach(&self) -> Reach {
        Reach::Cohort
    }

    fn forge(&self, uplinks: &Tensor, attackers: &[usize], _: &mut ChaCha8Rng) {
        send(uplinks, attackers, &(honest(uplinks, attackers).mean_dim(0, false, None) * -self.epsilon.0));
    }
}

/// Where a cohort has only attackers, they go by what they computed themselves.
fn honest(uplinks: &Tensor, attackers: &[usize]) -> Tensor {
    let places: Vec<usize> = (0..uplinks.size()[0] as usize).filter(|place| !attackers.contains(place)).collect();
    uplinks.index_select(0, &indices(if places.is_empty() { attackers } else { &places }))
}

pub fn send(uplinks: &Tensor, attackers: &[usize], vector: &Tensor) {
    attackers.iter().for_each(|&place| uplinks.get(place as i64).copy_(vector));
}
