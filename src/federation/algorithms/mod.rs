//! One file for each algorithm.

mod baselines;
mod decomfl;
mod fedavg;
mod fedbn;
mod fednova;
mod fedprox;
mod scaffold;

use anyhow::Result;
use tch::Tensor;

use super::split::SplitLearning;
use super::{ClientSettings, Cohort, Group, Population, State, Trained, Weighting};
use crate::compute::Param;
use crate::compute::{Descent, Layout};
use crate::settings::Registry;

/// What is particular to a federated algorithm. Sampling, the stages, the server's optimizer and evaluation are the
/// round's. The defaults are FedAvg's.
pub trait Algorithm {
    /// On a worker: trains a group, and gives each client's uplink.
    fn train(&self, group: &mut Group) -> Result<Trained>;

    /// On rank 0: the change that the server's optimizer takes, from the aggregate of the uplinks.
    fn conclude(&self, aggregate: Tensor, _cohort: &Cohort, _population: &Population) -> Tensor {
        aggregate
    }

    /// The names of the server's buffers that go down with the model, and that clients add to. They start at zero.
    fn shared(&self) -> &'static [&'static str] {
        &[]
    }

    /// The names of the buffers that each client remembers.
    fn kept(&self, _descent: &Descent) -> &'static [&'static str] {
        &[]
    }

    /// The one of those buffers that is a client's own model, if any. It is scored on the client's validation data.
    fn personal(&self) -> Option<&'static str> {
        None
    }

    /// The trainable parameters and the statistics that each client keeps to itself, from the model's first values on.
    fn private(&self, _layout: &Layout) -> Result<Vec<Param>> {
        Ok(Vec::new())
    }

    /// Present if an uplink is a few scalars, and not a change of the values.
    fn replay(&self) -> Option<&dyn Replay> {
        None
    }

    /// Present if the model is cut among the ranks, which then have a round of their own.
    #[doc(hidden)]
    fn split(&self) -> Option<&SplitLearning> {
        None
    }

    /// Sets its own defaults for the clients. `tunes_all` says whether a whole pretrained model trains.
    fn fill_in(&self, _client: &mut ClientSettings, _tunes_all: bool) {}

    /// Who trains.
    fn roster(&self) -> Roster {
        Roster::Cohort
    }

    /// A client's weight in the mean, unless the experiment says otherwise.
    fn weighting(&self, _descent: &Descent) -> Weighting {
        Weighting::Examples
    }

    /// Why the guarantee would not hold under this algorithm, if so.
    fn breaks(&self, _guarantee: Guarantee) -> Option<&'static str> {
        (!self.shared().is_empty())
            .then_some("its clients send more than the model's change, and the rest goes unchecked")
    }

    /// Refuses, before the first round, a population that it cannot train.
    fn check(&self, _population: &Population) -> Result<()> {
        Ok(())
    }
}

/// How every rank rebuilds the model from a round's aggregated scalars, so that the model itself never travels.
pub trait Replay {
    /// The round's steps, and the scalars of each. A robust rule takes each step on its own.
    fn shape(&self, round: usize, population: &Population) -> [usize; 2];

    /// The names of the state's buffers that it uses, and their first values.
    fn buffers(&self, descent: &Descent) -> Vec<(&'static str, f64)>;

    /// Changes the state in place, which is in host memory. It must give the same bits on every rank.
    fn apply(&self, state: &mut State, layout: &Layout, round: usize, scalars: &[f32], population: &Population);
}

/// Who trains.
#[derive(Clone, Copy, PartialEq)]
pub enum Roster {
    Cohort,
    /// This client in every round, with no server.
    Only(usize),
    /// One client that holds the others' data, with no server.
    Pooled,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Guarantee {
    Privacy,
    Robustness,
}

/// The algorithms that an experiment may name.
pub fn registry() -> Registry<dyn Algorithm> {
    Registry::<dyn Algorithm>::empty()
        .with("central", |algorithm: baselines::Central| Box::new(algorithm))
        .with("decomfl", |algorithm: decomfl::DeComFl| Box::new(algorithm))
        .with("fedavg", |algorithm: fedavg::FedAvg| Box::new(algorithm))
        .with("fedbn", |algorithm: fedbn::FedBn| Box::new(algorithm))
        .with("fednova", |algorithm: fednova::FedNova| Box::new(algorithm))
        .with("fedprox", |algorithm: fedprox::FedProx| Box::new(algorithm))
        .with("local", |algorithm: baselines::Local| Box::new(algorithm))
        .with("scaffold", |algorithm: scaffold::Scaffold| Box::new(algorithm))
        .with("split", |algorithm: SplitLearning| Box::new(algorithm))
}
