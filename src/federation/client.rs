//! The `client` part of an experiment: how each client trains.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schedule::Schedule;
use crate::compute::{Descent, Rule};
use crate::settings::{Amount, Fraction, NonNegative, Positive, choice};

/// A client's steps are all drawn before its first, so that it knows which embedding rows it needs.
const MOST_EXAMPLES_A_ROUND: usize = 100_000_000;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ClientSettings {
    /// Without a value: sgd for a model that starts at random, and else adamw.
    #[serde(with = "choice")]
    #[schemars(with = "Option<choice::Kinds<Rule>>")]
    pub(super) optimizer: Option<Rule>,
    /// The learning rate. Its default follows from the optimizer and the model.
    pub(super) lr: Option<NonNegative>,
    /// For sgd.
    momentum: Fraction,
    /// Whether the momentum is Nesterov's. Without a value, it is not.
    nesterov: Option<bool>,
    /// As in PyTorch.
    weight_decay: NonNegative,
    /// Whether biases and norms decay too. Without a value, they do.
    pub(super) decay_vectors: Option<bool>,
    /// The limit on the norm of each step's gradient.
    clip_norm: Option<Positive>,
    /// The examples of one pass.
    pub(super) batch_size: NonZeroUsize,
    /// The batches whose gradients make one step, as if they were one batch.
    pub(super) accumulation: NonZeroUsize,
    /// Passes over the client's examples in a round. Without this or `steps`, one.
    pub(super) epochs: Option<NonZeroUsize>,
    /// In place of `epochs`: this many full steps.
    pub(super) steps: Option<NonZeroUsize>,
    /// How the rate changes over the rounds.
    #[serde(with = "choice")]
    #[schemars(with = "Option<choice::Kinds<Schedule>>")]
    pub schedule: Option<Schedule>,
    /// Whether `schedule` counts all the run's steps instead. Without a value, it does not.
    pub(super) schedule_steps: Option<bool>,
    /// How the round's rate changes over a client's steps.
    #[serde(with = "choice")]
    #[schemars(with = "Option<choice::Kinds<Schedule>>")]
    step_schedule: Option<Schedule>,
    /// That a chosen client sends nothing back.
    pub(super) drop_probability: Fraction,
    /// How much of its data each client holds out.
    pub validation: Option<Amount>,
}

impl Default for ClientSettings {
    fn default() -> Self {
        Self {
            optimizer: None,
            lr: None,
            momentum: Fraction(0.0),
            nesterov: None,
            weight_decay: NonNegative(0.0),
            decay_vectors: None,
            clip_norm: None,
            batch_size: NonZeroUsize::new(16).expect("sixteen is not zero"),
            accumulation: NonZeroUsize::MIN,
            epochs: None,
            steps: None,
            schedule: None,
            schedule_steps: None,
            step_schedule: None,
            drop_probability: Fraction(0.0),
            validation: None,
        }
    }
}

impl ClientSettings {
    /// Fills in the defaults that depend on the model.
    pub fn resolve(&mut self, is_built_in: bool, has_adapter: bool) -> Result<()> {
        ensure!(self.epochs.is_none() || self.steps.is_none(), "`client`: give `epochs` or `steps`, not both");
        self.epochs = self.epochs.or(self.steps.is_none().then_some(NonZeroUsize::MIN));
        let rule = *self.optimizer.get_or_insert(if is_built_in { Rule::Sgd {} } else { Rule::adamw() });
        let is_sgd = rule == Rule::Sgd {};
        ensure!(is_sgd || self.momentum.0 == 0.0, "`client.momentum` is for sgd; adamw has `client.optimizer.betas`");
        ensure!(self.nesterov != Some(true) || self.momentum.0 > 0.0, "`client.nesterov` needs a `client.momentum`");
        let NonNegative(lr) = *self.lr.get_or_insert(NonNegative(match (is_sgd, is_built_in, has_adapter) {
            (true, true, _) => 0.05,
            (true, false, _) => 0.01,
            (false, true, _) => 1e-3,
            (false, false, true) => 3e-4,
            (false, false, false) => 5e-5,
        }));
        for (key, schedule) in [("schedule", self.schedule), ("step_schedule", self.step_schedule)] {
            let floor = schedule.map_or(0.0, Schedule::floor);
            ensure!(floor <= lr, "`client.{key}.floor` is a rate, and {floor} is above `client.lr`, {lr}");
        }
        ensure!(
            !matches!(self.validation, Some(Amount::All | Amount::Percent(100.0))),
            "`client.validation` leaves nothing to train on"
        );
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

    pub fn descent(&self) -> Descent {
        let (rule, NonNegative(lr)) = self.optimizer.zip(self.lr).expect("the settings were resolved");
        let clip_norm = self.clip_norm.map(|norm| norm.0);
        Descent {
            rule,
            lr,
            momentum: self.momentum.0,
            nesterov: self.nesterov == Some(true),
            weight_decay: self.weight_decay.0,
            decays_vectors: self.decay_vectors != Some(false),
            clip_norm,
        }
    }

    /// Gives rounds this many steps, unless they have epochs or steps.
    pub(super) fn usual_steps(&mut self, steps: usize) {
        self.steps = self.steps.or(NonZeroUsize::new(steps).filter(|_| self.epochs.is_none()));
    }

    /// The rate at one of a round's `steps`, if a schedule over the run decides it.
    pub(super) fn scheduled_rate(&self, [round, rounds]: [usize; 2], [step, steps]: [usize; 2]) -> Option<f64> {
        let [step, steps] = if self.schedule_steps == Some(true) { [step, steps] } else { [0, 1] };
        self.schedule.map(|schedule| schedule.rate(self.descent().lr, (round - 1) * steps + step, rounds * steps))
    }

    /// The rate of each step, for a client that has this many examples.
    pub(super) fn rates(&self, round: usize, rounds: usize, examples: usize) -> Vec<f64> {
        let steps = self.steps_a_round(examples);
        let rate = |step: usize| {
            let peak = self.scheduled_rate([round, rounds], [step, steps]).unwrap_or(self.descent().lr);
            self.step_schedule.map_or(peak, |schedule| schedule.rate(peak, step, steps))
        };
        (0..steps).map(rate).collect()
    }

    /// The steps between two shuffles.
    pub(super) fn steps_a_pass(&self, examples: usize) -> usize {
        let size = self.step_size(examples);
        if self.steps.is_some() { examples / size } else { examples.div_ceil(size) }
    }

    pub(super) fn steps_a_round(&self, examples: usize) -> usize {
        self.steps.map_or_else(|| self.epochs.map_or(1, usize::from) * self.steps_a_pass(examples), usize::from)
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
