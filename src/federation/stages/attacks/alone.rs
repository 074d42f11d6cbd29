//! Attackers that need to know nothing of the others.

use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::{Attack, Reach};
use crate::compute::random_vector;
use crate::settings::NonNegative;

/// Sends noise.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Gaussian {
    /// Of each value.
    deviation: NonNegative,
}

impl Default for Gaussian {
    fn default() -> Self {
        Self { deviation: NonNegative(200.0) }
    }
}

impl Attack for Gaussian {
    fn reach(&self) -> Reach {
        Reach::Own
    }

    fn forge(&self, uplinks: &Tensor, attackers: &[usize], random: &mut ChaCha8Rng) {
        for mut row in attackers.iter().map(|&place| uplinks.get(place as i64)) {
            row.copy_(&(random_vector(row.numel(), StandardNormal, random) * self.deviation.0));
        }
    }
}

/// Sends the opposite of its own uplink.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Sign {
    /// On its opposite.
    scale: NonNegative,
}

impl Default for Sign {
    fn default() -> Self {
        Self { scale: NonNegative(1.0) }
    }
}

impl Attack for Sign {
    fn reach(&self) -> Reach {
        Reach::Own
    }

    fn forge(&self, uplinks: &Tensor, attackers: &[usize], _: &mut ChaCha8Rng) {
        attackers.iter().for_each(|&place| drop(uplinks.get(place as i64).g_mul_scalar_(-self.scale.0)));
    }
}

/// Trains with the classes in reverse order.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LabelFlip {}

impl Attack for LabelFlip {
    fn reach(&self) -> Reach {
        Reach::Labels
    }

    fn forge(&self, _: &Tensor, _: &[usize], _: &mut ChaCha8Rng) {}
}
