//! The experiment file, the run folder and its checkpoints, and the wiring of the parts into a job.

mod checkpoint;
mod client_files;
mod durable;
mod earlier;
mod experiment;
mod folder;
mod guard;
mod identity;
mod job;
mod lock;
mod overrides;
mod overview;
mod parties;
mod plan;
mod record;
pub mod report;
mod saving;
pub mod schema;
mod summary;
mod sweep;
mod tensorboard;
mod trained;

pub use experiment::Experiment;
pub use guard::Guard;
pub use job::{Job, Observer};
pub use overrides::Override;
pub use overview::Overview;
pub use record::Record;
pub use saving::CheckpointSettings;
pub use sweep::{Schedule, Share, Sweep};
pub use trained::{Assessment, Trained};

use crate::federation::Kinds;
use crate::settings::Registry;
use crate::task::{self, Trainer};

/// The kinds that an experiment may name. A program built on this library adds its own.
pub struct Registries {
    pub tasks: Registry<dyn Trainer>,
    pub methods: Kinds,
}

impl Default for Registries {
    fn default() -> Self {
        Self { tasks: task::registry(), methods: Kinds::default() }
    }
}
