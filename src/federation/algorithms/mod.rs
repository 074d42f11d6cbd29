//! One file for each algorithm.

mod fedavg;

use tch::Tensor;

use super::worker::Group;
use crate::settings::Registry;
use crate::task::Tally;

/// What is particular to a federated algorithm. Sampling, dealing, summing across ranks and evaluating are the round's.
pub trait Algorithm {
    /// The weight of a client with this many examples. The round scales the cohort's weights to sum to one.
    fn weight(&self, examples: usize) -> f64;

    /// On a worker: trains a group from the `downlink`, and adds each client's uplink, times its share, to `sum`.
    fn train(&self, group: &Group, downlink: &Tensor, sum: &Tensor) -> Vec<Tally>;

    /// On rank 0: the model's next trainable values, given the weighted mean of the uplinks. The old `values` must stay
    /// as they are, since a checkpoint may be reading them.
    fn apply(&self, values: &Tensor, mean: &Tensor) -> Tensor;

    /// What one real client would exchange in a round, for a model with this many trainable values.
    fn traffic(&self, values: usize) -> Traffic;
}

/// In bytes.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub up: usize,
    pub down: usize,
}

impl Traffic {
    pub fn times(self, clients: usize) -> Self {
        Self { up: self.up * clients, down: self.down * clients }
    }
}

/// The algorithms that an experiment may name.
pub fn registry() -> Registry<dyn Algorithm> {
    Registry::<dyn Algorithm>::empty().with("fedavg", |algorithm: fedavg::FedAvg| Box::new(algorithm))
}
