//! A program of one's own, on top of the library.

use std::process::ExitCode;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::federation::Algorithm;
use crate::federation::stages::aggregators::Aggregator;
use crate::federation::stages::attacks::Attack;
use crate::run::Registries;
use crate::task::Trainer;

/// The whole of `fedmpi`, with more kinds that an experiment may name.
///
/// A kind's type is also its settings: `{kind: NAME, key: value}` is read into it, and its defaults are written to the
/// run's `config.yaml`. A name that is taken replaces the built-in kind.
#[derive(Default)]
pub struct Program(Registries);

impl Program {
    /// Adds a choice of `task`.
    pub fn task<T: Trainer + Serialize + DeserializeOwned + 'static>(mut self, name: &'static str) -> Self {
        self.0.tasks = self.0.tasks.with_any(name, |own: T| Box::new(own));
        self
    }

    /// Adds a choice of `algorithm`.
    pub fn algorithm<T: Algorithm + Serialize + DeserializeOwned + 'static>(mut self, name: &'static str) -> Self {
        self.0.methods.algorithms = self.0.methods.algorithms.with_any(name, |own: T| Box::new(own));
        self
    }

    /// Adds a choice of `aggregator`.
    pub fn aggregator<T: Aggregator + Serialize + DeserializeOwned + 'static>(mut self, name: &'static str) -> Self {
        self.0.methods.aggregators = self.0.methods.aggregators.with_any(name, |own: T| Box::new(own));
        self
    }

    /// Adds a choice of `attack`.
    pub fn attack<T: Attack + Serialize + DeserializeOwned + 'static>(mut self, name: &'static str) -> Self {
        self.0.methods.attacks = self.0.methods.attacks.with_any(name, |own: T| Box::new(own));
        self
    }

    /// Reads the command line, and carries it out. Call this first, before any thread is started.
    pub fn main(self) -> ExitCode {
        super::main(&self.0)
    }
}
