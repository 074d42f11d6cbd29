//! The round. Rank 0 gives orders, and every rank, rank 0 too, carries each one out through the same code.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use tch::{Device, Tensor};

use super::algorithms::{Algorithm, Traffic};
use super::cohort::{Population, deal};
use super::worker::{Assignment, Worker};
use crate::cluster::World;
use crate::compute::{all_finite, host_values};
use crate::data::Split;
use crate::task::Tally;

#[derive(Serialize, Deserialize)]
enum Order {
    /// Take rank 0's trainable values.
    Receive,
    /// With each worker's clients.
    Train {
        round: usize,
        hands: Vec<Vec<Assignment>>,
    },
    Evaluate(Split),
    Finish,
}

/// What a round's training gave.
pub struct Round {
    /// The cohort in ascending order, each client with its tally.
    pub clients: Vec<(usize, Tally)>,
    /// Of the whole cohort.
    pub traffic: Traffic,
}

/// One rank's part in the run.
pub struct Federation<'a> {
    world: &'a World,
    population: Population<'a>,
    algorithm: &'a dyn Algorithm,
    /// Absent on rank 0, unless it is the only rank.
    worker: Option<Worker<'a>>,
    /// The model's trainable values and the sum of the uplinks, on the worker's device or else in host memory.
    values: Tensor,
    sum: Tensor,
    are_workers_current: bool,
}

impl<'a> Federation<'a> {
    /// Only rank 0's `values` count; the others' need only be of the right size.
    pub fn new(
        world: &'a World,
        population: Population<'a>,
        algorithm: &'a dyn Algorithm,
        worker: Option<Worker<'a>>,
        values: &Tensor,
    ) -> Self {
        let values = values.to(worker.as_ref().map_or(Device::Cpu, |worker| worker.learner.device));
        Self { world, population, algorithm, worker, sum: values.empty_like(), values, are_workers_current: false }
    }

    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// On rank 0: trains round number `round`, and moves the model.
    pub fn train(&mut self, round: usize) -> Result<Round> {
        let cohort = self.population.draw(round);
        let weight = |client: usize| self.algorithm.weight(self.population.partition[client].len());
        let total: f64 = cohort.iter().copied().map(weight).sum();
        let assign = |&client: &usize| {
            (self.population.cost(client), Assignment { client, share: (weight(client) / total) as f32 })
        };
        let hands = deal(cohort.iter().map(assign).collect(), self.workers());
        let mut clients = self.command(Order::Train { round, hands })?;
        clients.sort_by_key(|(client, _)| *client);

        const HINT: &str = "lower `client.lr`, or set `client.clip_norm`";
        if let Some((client, _)) = clients.iter().find(|(_, tally)| !tally.loss().is_finite()) {
            bail!("round {round}: the loss of client {client} is no longer finite; {HINT}");
        }
        self.values = self.algorithm.apply(&self.values, &self.sum);
        self.are_workers_current = false;
        if !all_finite(&self.values) {
            let (client, _) =
                clients.iter().max_by(|(_, a), (_, b)| a.loss().total_cmp(&b.loss())).expect("a cohort has a client");
            bail!("round {round}: the model is no longer finite, and client {client} had the largest loss; {HINT}");
        }
        Ok(Round { traffic: self.algorithm.traffic(self.values.numel()).times(clients.len()), clients })
    }

    /// On rank 0: scores the model on a split.
    pub fn evaluate(&mut self, split: Split) -> Result<Tally> {
        Ok(self.command(Order::Evaluate(split))?.iter().map(|(_, tally)| tally).sum())
    }

    /// On rank 0: lets the workers go.
    pub fn finish(&self) -> Result<()> {
        self.world.share(|| Ok(Order::Finish)).map(drop)
    }

    /// On the other ranks: carries out orders until the last.
    pub fn serve(&mut self) -> Result<()> {
        loop {
            match self.world.share(|| unreachable!("only rank 0 gives orders"))? {
                Order::Finish => return Ok(()),
                order => self.obey(&order)?,
            };
        }
    }

    fn command(&mut self, order: Order) -> Result<Vec<(usize, Tally)>> {
        if !std::mem::replace(&mut self.are_workers_current, true) && self.world.size() > 1 {
            self.obey(&self.world.share(|| Ok(Order::Receive))?)?;
        }
        self.obey(&self.world.share(|| Ok(order))?)
    }

    /// Gives rank 0 the tallies, each with its client or its worker.
    fn obey(&mut self, order: &Order) -> Result<Vec<(usize, Tally)>> {
        let (world, own) = (self.world, self.world.rank().saturating_sub(1));
        let tallies = match (order, &self.worker) {
            (Order::Receive, _) => {
                let mut received = self.values.to(Device::Cpu);
                world.broadcast(host_values(&mut received));
                self.values.copy_(&received);
                return Ok(Vec::new());
            }
            (Order::Train { round, hands }, Some(worker)) => {
                worker.train(self.algorithm, *round, &hands[own], &self.values, &self.sum.zero_())
            }
            (Order::Evaluate(split), Some(worker)) => {
                vec![(own, worker.evaluate(*split, [own, self.workers()], &self.values))]
            }
            (Order::Finish, _) | (_, None) => Vec::new(),
        };
        let tallies = world.collect(tallies)?.concat();
        if matches!(order, Order::Train { .. }) && world.size() > 1 {
            world.sum_others(host_values(&mut self.sum.to(Device::Cpu)));
        }
        Ok(tallies)
    }

    fn workers(&self) -> usize {
        (self.world.size() - 1).max(1)
    }
}
