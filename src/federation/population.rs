//! All the clients, and what each holds.

use std::sync::OnceLock;

use anyhow::{Result, ensure};
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

use super::algorithms::Roster;
use super::client::ClientSettings;
use crate::compute::{Descent, Purpose, Seed};
use crate::settings::Amount;
use crate::task::Example;
use rand::distr::weighted::WeightedIndex;

/// Example numbers, by client.
#[derive(Default, Serialize, Deserialize)]
pub struct Clients {
    pub train: Vec<Vec<u32>>,
    /// What `client.validation` holds out. A client with one example has none.
    pub validation: Vec<Vec<u32>>,
    /// How many a round is to have.
    pub per_round: usize,
    #[serde(skip)]
    pub(super) by_size: OnceLock<WeightedIndex<usize>>,
    /// Each client's, in all its examples.
    #[serde(skip)]
    pub(super) rows: OnceLock<Vec<usize>>,
}

impl Clients {
    pub fn new(
        mut train: Vec<Vec<u32>>,
        settings: &ClientSettings,
        per_round: Amount,
        roster: Roster,
        seed: Seed,
    ) -> Result<Self> {
        let (clients, per_round) = (train.len(), per_round.of(train.len()));
        ensure!(per_round <= clients, "`clients_per_round` is {per_round}, but `partition.clients` is only {clients}");
        let mut validation = Vec::new();
        if let Some(amount) = settings.validation {
            for (client, examples) in train.iter_mut().enumerate() {
                examples.shuffle(&mut seed.stream(Purpose::ClientHoldOut, [0, client]));
                validation.push(examples.split_off(examples.len().saturating_sub(amount.of(examples.len())).max(1)));
            }
            ensure!(
                validation.iter().any(|own| !own.is_empty()),
                "`client.validation`: no client has an example to spare"
            );
        }
        match roster {
            Roster::Cohort => {}
            Roster::Only(client) => {
                ensure!(client < clients, "`algorithm.client` is {client}, but the clients are 0 to {}", clients - 1)
            }
            Roster::Pooled => train = vec![train.concat()],
        }
        settings.check_work(train.iter().map(Vec::len).max().unwrap_or(0))?;
        Ok(Self {
            train,
            validation,
            per_round: if roster == Roster::Cohort { per_round } else { 1 },
            ..Self::default()
        })
    }

    /// Draws a client in proportion to its examples.
    pub(super) fn by_size(&self) -> &WeightedIndex<usize> {
        self.by_size
            .get_or_init(|| WeightedIndex::new(self.train.iter().map(Vec::len)).expect("every client has an example"))
    }
}

/// All clients, and how they train.
#[derive(Clone, Copy)]
pub struct Population<'a> {
    pub examples: &'a [Example],
    /// How many validation and test examples there are.
    pub held_out: [usize; 2],
    pub clients: &'a Clients,
    pub settings: &'a ClientSettings,
    pub rounds: usize,
    pub seed: Seed,
}

impl<'a> Population<'a> {
    pub fn count(&self) -> usize {
        self.clients.train.len()
    }

    /// How many examples the client trains on.
    pub fn size(&self, client: usize) -> usize {
        self.clients.train[client].len()
    }

    pub fn descent(&self) -> Descent {
        self.settings.descent()
    }

    /// The learning rate of each of the client's steps in a round.
    pub fn rates(&self, round: usize, client: usize) -> Vec<f64> {
        self.settings.rates(round, self.rounds, self.size(client))
    }

    /// The rate that a round starts with, if a schedule over the run decides it.
    pub fn scheduled_rate(&self, round: usize) -> Option<f64> {
        self.settings.scheduled_rate([round, self.rounds], [0, self.settings.steps_a_round(self.size(0))])
    }

    /// For an algorithm that divides by the rates.
    pub fn require_rates(&self) -> Result<()> {
        ensure!(
            self.rates(self.rounds, 0)[0] > 0.0,
            "it divides by the learning rate, which is zero by the last round"
        );
        Ok(())
    }

    pub(super) fn examples_of(&self, client: usize) -> impl Iterator<Item = &'a Example> {
        self.clients.train[client].iter().map(|&example| &self.examples[example as usize])
    }

    /// The rows that the client is expected to pass through the model in a round.
    pub(super) fn cost(&self, client: usize) -> usize {
        let of_all = || (0..self.count()).map(|own| self.examples_of(own).map(Example::rows).sum()).collect();
        let (examples, rows) = (self.size(client), self.clients.rows.get_or_init(of_all)[client]);
        rows.saturating_mul(self.settings.examples_a_round(examples)) / examples
    }
}
