//! The attack on Krum of Fang et al. (2020, arXiv:1911.11815), with DeComFL's constants: the largest step against Krum's
//! own pick that Krum would still pick.

use rand::RngExt;
use rand::distr::StandardUniform;
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::colluding::send;
use super::{Attack, Reach};
use crate::compute::{add_scaled, random_vector};
use crate::federation::stages::aggregators::{distances, distances_from, ranking};
use crate::settings::{NonNegative, Positive};

/// Sends the largest step against Krum's own pick that Krum would still pick.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Krum {
    /// The step in each coordinate is halved from `start`, until it is picked or no more than `least`.
    start: Positive,
    /// The smallest step that is tried.
    least: Positive,
    /// All attackers but the first add a random vector of up to this length.
    jitter: NonNegative,
}

impl Default for Krum {
    fn default() -> Self {
        Self { start: Positive(0.25), least: Positive(2e-5), jitter: NonNegative(0.01) }
    }
}

impl Attack for Krum {
    fn reach(&self) -> Reach {
        Reach::Cohort
    }

    fn forge(&self, uplinks: &Tensor, attackers: &[usize], random: &mut ChaCha8Rng) {
        let mut apart = distances(uplinks);
        let direction = uplinks.get(ranking(&apart, attackers.len())[0] as i64).sign();
        for step in std::iter::successors(Some(self.start.0), |&step| (step > self.least.0).then_some(step / 2.0)) {
            let forgery = &direction * -step;
            send(uplinks, attackers, &forgery);
            let to_forgery = distances_from(&forgery, uplinks);
            for &attacker in attackers {
                apart.iter_mut().zip(&to_forgery).for_each(|(row, distance)| row[attacker] = *distance);
                apart[attacker].clone_from(&to_forgery);
            }
            if attackers.contains(&ranking(&apart, attackers.len())[0]) {
                break;
            }
        }
        for &place in attackers.iter().skip(1) {
            let jitter = random_vector(direction.numel(), StandardUniform, random) - 0.5;
            let length = random.random::<f64>() * self.jitter.0;
            add_scaled(&uplinks.get(place as i64), &jitter, length / jitter.norm().double_value(&[]).max(f64::EPSILON));
        }
    }
}
