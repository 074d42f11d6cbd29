//! Differential privacy for whole clients (McMahan et al., 2018, arXiv:1710.06963), with the fixed divisor.

use anyhow::{Result, bail, ensure};
use rand_distr::StandardNormal;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::accountant::Accountant;
use crate::compute::{Purpose, add_scaled, random_vector};
use crate::federation::Population;
use crate::settings::{NonNegative, Positive};

/// The noise multipliers that the accountant is made for.
const NOISE_RANGE: [f64; 2] = [0.01, 1e4];

/// The `privacy` part of an experiment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PrivacySettings {
    /// The limit on the norm of a client's uplink.
    #[serde(default = "usual_clip_norm")]
    pub clip_norm: Positive,
    /// The deviation of the noise on the sum, over `clip_norm`.
    noise_multiplier: Option<NonNegative>,
    /// What the whole run may spend.
    pub epsilon: Option<Positive>,
    /// The probability with which epsilon may fail.
    #[serde(default = "usual_delta")]
    pub delta: Positive,
}

fn usual_clip_norm() -> Positive {
    Positive(1.0)
}

fn usual_delta() -> Positive {
    Positive(1e-5)
}

pub struct Privacy {
    pub settings: PrivacySettings,
    pub noise_multiplier: f64,
    /// Absent without noise, when there is no privacy to account for.
    accountant: Option<Accountant>,
}

impl PrivacySettings {
    pub fn check(&self) -> Result<()> {
        let [least, most] = NOISE_RANGE;
        ensure!(self.delta.0 < 1.0, "`privacy.delta`: found {}, expected a number below 1", self.delta.0);
        match (self.noise_multiplier, self.epsilon) {
            (Some(NonNegative(noise)), None) if noise > 0.0 && !(least..=most).contains(&noise) => {
                bail!("`privacy.noise_multiplier`: found {noise}, expected {least} to {most}, or 0 to clip only")
            }
            (Some(_), None) | (None, Some(_)) => Ok(()),
            _ => bail!("`privacy`: give one of `noise_multiplier` and `epsilon`"),
        }
    }
}

impl Privacy {
    pub fn new(settings: PrivacySettings, population: &Population) -> Result<Self> {
        let rate = population.clients.per_round as f64 / population.count() as f64;
        let noise_multiplier = match settings.epsilon {
            None => settings.noise_multiplier.map_or(0.0, |noise| noise.0),
            Some(Positive(target)) => {
                let spent = |noise| Accountant::new(rate, noise).epsilon(population.rounds, settings.delta.0);
                let [mut too_little, mut enough] = NOISE_RANGE;
                ensure!(
                    spent(enough) <= target,
                    "`privacy.epsilon`: no noise reaches {target}; the least is {:.2e}",
                    spent(enough)
                );
                while enough / too_little > 1.0 + 1e-5 {
                    let middle = (too_little * enough).sqrt();
                    *if spent(middle) <= target { &mut enough } else { &mut too_little } = middle;
                }
                enough
            }
        };
        Ok(Self {
            settings,
            noise_multiplier,
            accountant: (noise_multiplier > 0.0).then(|| Accountant::new(rate, noise_multiplier)),
        })
    }

    /// What this many rounds spend.
    pub fn epsilon(&self, rounds: usize) -> Option<f64> {
        self.accountant.as_ref().map(|accountant| accountant.epsilon(rounds, self.settings.delta.0))
    }

    /// `mean` is the sum of the clipped uplinks over the expected size of a cohort.
    pub fn add_noise(&self, mean: &Tensor, population: &Population, round: usize) {
        let noise =
            random_vector(mean.numel(), StandardNormal, &mut population.seed.stream(Purpose::PrivacyNoise, [round, 0]));
        let deviation = self.noise_multiplier * self.settings.clip_norm.0 / population.clients.per_round as f64;
        add_scaled(mean, &noise.to(mean.device()), deviation);
    }
}
