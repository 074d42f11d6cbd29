//! The `client` part of an experiment: how each client trains.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::compute::{Descent, Rule};
use crate::model::ModelSettings;
use crate::settings::{Fraction, NonNegative, Positive, choice};

/// A client's steps are all drawn before its first, so that it knows which embedding rows it needs.
const MOST_EXAMPLES_A_ROUND: usize = 100_000_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClientSettings {
    #[serde(with = "choice")]
    optimizer: Option<Rule>,
    lr: Option<NonNegative>,
    momentum: Fraction,
    weight_decay: NonNegative,
    clip_norm: Option<Positive>,
    pub(super) batch_size: NonZeroUsize,
    /// The batches whose gradients make one step, as if they were one batch.
    pub(super) accumulation: NonZeroUsize,
    pub(super) epochs: Option<NonZeroUsize>,
    pub(super) steps: Option<NonZeroUsize>,
}

impl Default for ClientSettings {
    fn default() -> Self {
        Self {
            optimizer: None,
            lr: None,
            momentum: Fraction(0.0),
            weight_decay: NonNegative(0.0),
            clip_norm: None,
            batch_size: NonZeroUsize::new(16).expect("sixteen is not zero"),
            accumulation: NonZeroUsize::MIN,
            epochs: None,
            steps: None,
        }
    }
}

impl ClientSettings {
    /// Fills in the defaults that depend on the model.
    pub fn resolve(&mut self, model: &ModelSettings) -> Result<()> {
        ensure!(self.epochs.is_none() || self.steps.is_none(), "`client`: give `epochs` or `steps`, not both");
        self.epochs = self.epochs.or(self.steps.is_none().then_some(NonZeroUsize::MIN));
        let rule = *self.optimizer.get_or_insert(if model.is_built_in() { Rule::Sgd {} } else { Rule::adamw() });
        let is_sgd = rule == Rule::Sgd {};
        ensure!(is_sgd || self.momentum.0 == 0.0, "`client.momentum` is for sgd; adamw has `client.optimizer.betas`");
        self.lr.get_or_insert(NonNegative(match (is_sgd, model.is_built_in(), model.adapter.is_some()) {
            (true, true, _) => 0.05,
            (true, false, _) => 0.01,
            (false, true, _) => 1e-3,
            (false, false, true) => 3e-4,
            (false, false, false) => 5e-5,
        }));
        Ok(())
    }

    /// `examples` is the size of the largest client.
    pub fn check_work(&self, examples: usize) -> Result<()> {
        let work = self.examples_a_round(examples);
        ensure!(
            work <= MOST_EXAMPLES_A_ROUND,
            "`client`: a client would train on {work} examples a round, over the limit of {MOST_EXAMPLES_A_ROUND}; lower `epochs` or `steps`"
        );
        Ok(())
    }

    pub(super) fn descent(&self) -> Descent {
        let (rule, NonNegative(lr)) = self.optimizer.zip(self.lr).expect("the settings were resolved");
        let clip_norm = self.clip_norm.map(|norm| norm.0);
        Descent { rule, lr, momentum: self.momentum.0, weight_decay: self.weight_decay.0, clip_norm }
    }

    /// The examples of one step, for a client that has this many.
    pub(super) fn step_size(&self, examples: usize) -> usize {
        self.batch_size.saturating_mul(self.accumulation).get().min(examples)
    }

    /// The examples that a client with this many trains on in a round, repeats counted.
    pub(super) fn examples_a_round(&self, examples: usize) -> usize {
        match (self.steps, self.epochs) {
            (Some(steps), _) => steps.get().saturating_mul(self.step_size(examples)),
            (None, epochs) => epochs.map_or(1, usize::from).saturating_mul(examples),
        }
    }
}
