//! The `server` part of an experiment: how the clients' combined change moves the model.
//!
//! SGD with momentum is FedAvgM (Hsu et al., 2019, arXiv:1909.06335). The others are FedAdagrad, FedYogi and FedAdam
//! (Reddi et al., 2021, arXiv:2003.00295, algorithm 2), which have no bias correction. The default is FedAvg.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::state::State;
use crate::settings::{Fraction, NonNegative, Positive, choice};

const MEAN: &str = "server_mean";
const SQUARE: &str = "server_square";

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ServerSettings {
    /// What moves the model by the clients' combined change.
    #[serde(with = "choice")]
    #[schemars(with = "choice::Kinds<Rule>")]
    optimizer: Rule,
    /// Without a value: 1 for sgd, and else 0.01, or 0.001 for a pretrained model.
    lr: Option<NonNegative>,
    /// The paper's beta 1, for the adaptive optimizers.
    momentum: Option<Fraction>,
    /// A client's weight in the mean.
    pub(super) weighting: Option<Weighting>,
    /// Score and write a moving average of the rounds' models, of which at most this share stays in each round.
    average: Option<Fraction>,
}

/// A client's weight in the mean.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Weighting {
    Examples,
    Equal,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Rule {
    /// Gradient descent, with `momentum` if that is set.
    Sgd {},
    /// FedAdagrad.
    Adagrad {
        /// Added to the root of the second moment, which starts at its square.
        #[serde(default = "usual_tau")]
        tau: Positive,
    },
    /// FedYogi.
    Yogi(Smoothing),
    /// FedAdam.
    Adam(Smoothing),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Smoothing {
    /// Of the second moment.
    beta2: Fraction,
    /// Added to the root of the second moment, which starts at its square.
    tau: Positive,
}

fn usual_tau() -> Positive {
    Positive(1e-3)
}

impl Default for Smoothing {
    fn default() -> Self {
        Self { beta2: Fraction(0.99), tau: usual_tau() }
    }
}

impl Default for Rule {
    fn default() -> Self {
        Self::Sgd {}
    }
}

impl ServerSettings {
    pub(super) fn resolve(&mut self, starts_at_random: bool) {
        let adaptive_lr = if starts_at_random { 1e-2 } else { 1e-3 };
        let (lr, momentum) = match self.optimizer {
            Rule::Sgd {} => (1.0, 0.0),
            Rule::Adagrad { .. } => (adaptive_lr, 0.0),
            Rule::Yogi(_) | Rule::Adam(_) => (adaptive_lr, 0.9),
        };
        self.lr.get_or_insert(NonNegative(lr));
        self.momentum.get_or_insert(Fraction(momentum));
    }

    /// Whether it only adds the change.
    pub(super) fn is_plain(&self) -> bool {
        self.buffers() == 0 && self.rates().0 == 1.0
    }

    /// How many buffers of the values' size it keeps.
    pub(super) fn buffers(&self) -> usize {
        usize::from(self.rates().1 > 0.0) + usize::from(!matches!(self.optimizer, Rule::Sgd {}))
    }

    pub(super) fn step(&self, state: &mut State, change: &Tensor) {
        let (lr, momentum) = self.rates();
        let mut direction = match self.optimizer {
            _ if momentum == 0.0 => change.shallow_clone(),
            Rule::Sgd {} => state.update(MEAN, 0.0, |mean| mean * momentum + change),
            _ => state.update(MEAN, 0.0, |mean| change.lerp(mean, momentum)),
        };
        if let Rule::Adagrad { tau } | Rule::Yogi(Smoothing { tau, .. }) | Rule::Adam(Smoothing { tau, .. }) =
            self.optimizer
        {
            let latest = change.square();
            let square = state.update(SQUARE, tau.0 * tau.0, |square| match self.optimizer {
                Rule::Adam(Smoothing { beta2, .. }) => latest.lerp(square, beta2.0),
                Rule::Yogi(Smoothing { beta2, .. }) => {
                    square.addcmul(&(square - &latest).sign_(), &(latest * (beta2.0 - 1.0)))
                }
                _ => square + latest,
            });
            direction = direction.g_div(&square.sqrt().g_add_scalar_(tau.0));
        }
        state.values = &state.values + if lr == 1.0 { direction } else { direction * lr };
    }

    pub(super) fn averages(&self) -> bool {
        self.average.is_some_and(|decay| decay.0 > 0.0)
    }

    /// After a round's step. The average reaches back a ninth of the run at most, so that it forgets the first weights.
    pub(super) fn keep_average(&self, state: &mut State, round: usize) {
        if let Some(Fraction(decay)) = self.average.filter(|_| self.averages()) {
            state.average(decay.min(round as f64 / (round + 9) as f64));
        }
    }

    fn rates(&self) -> (f64, f64) {
        let (lr, momentum) = self.lr.zip(self.momentum).expect("the settings were resolved");
        (lr.0, momentum.0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Where a value that starts at zero is after the changes 3 and then -1.
    fn reached(settings: Value) -> f64 {
        let (mut settings, mut state): (ServerSettings, _) =
            (serde_json::from_value(settings).unwrap(), State::new(Tensor::from(0.0)));
        settings.resolve(true);
        [3.0, -1.0].into_iter().for_each(|change| settings.step(&mut state, &Tensor::from(change)));
        state.values.double_value(&[])
    }

    #[test]
    fn two_steps_are_those_worked_by_hand() {
        let smooth = |kind| json!({"optimizer": {"kind": kind, "beta2": 0.5, "tau": 2}, "lr": 1, "momentum": 0.5});
        let step = |mean: f64, square: f64| mean / (square.sqrt() + 2.0);
        for (settings, expected) in [
            (json!({}), 2.0),
            // The velocity is 3, then 0.5.
            (json!({"lr": 2, "momentum": 0.5}), 7.0),
            (json!({"optimizer": {"kind": "adagrad", "tau": 2}, "lr": 1}), step(3.0, 13.0) + step(-1.0, 14.0)),
            // The mean is 1.5, then 0.25, and the square starts at 4.
            (smooth("adam"), step(1.5, 6.5) + step(0.25, 3.75)),
            (smooth("yogi"), step(1.5, 8.5) + step(0.25, 8.0)),
        ] {
            assert!((reached(settings.clone()) - expected).abs() < 1e-12, "{settings}");
        }
    }
}
