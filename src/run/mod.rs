//! The experiment file, the run folder, and the wiring of the parts into a job.

mod experiment;
mod folder;
mod job;
mod overrides;
mod record;

pub use experiment::Experiment;
pub use job::{Job, Observer, Overview};
pub use overrides::Override;
pub use record::Record;

use crate::federation::{self, Algorithm};
use crate::settings::Registry;
use crate::task::{self, Trainer};

/// The kinds that an experiment may name. A program built on this library adds its own.
pub struct Registries {
    pub tasks: Registry<dyn Trainer>,
    pub algorithms: Registry<dyn Algorithm>,
}

impl Default for Registries {
    fn default() -> Self {
        Self { tasks: task::registry(), algorithms: federation::registry() }
    }
}
