//! A federated-learning simulator for HPC clusters.
//!
//! A [`Program`] is the `fedmpi` command with kinds of your own. Each kind is one trait:
//!
//! | To add | Implement | See |
//! |---|---|---|
//! | A task | [`Trainer`] | `examples/ordinal.rs` |
//! | An algorithm | [`Algorithm`] | `examples/ditto.rs` |
//! | An aggregator | [`Aggregator`] | `examples/clipped_mean.rs` |
//! | An attack | [`Attack`] | |
//!
//! `docs/extending.md` shows the crate around such a program. What is named here is the library's whole surface.

// These are public only for the tests. Each uses only those after it.
#[doc(hidden)]
pub mod cli;

#[doc(hidden)]
pub mod run;

#[doc(hidden)]
pub mod federation;

#[doc(hidden)]
pub mod cluster;

#[doc(hidden)]
pub mod task;

#[doc(hidden)]
pub mod model;

#[doc(hidden)]
pub mod data;

#[doc(hidden)]
pub mod compute;

#[doc(hidden)]
pub mod settings;

mod activity;

pub use anyhow::{self, Result};
pub use rand_chacha::ChaCha8Rng;
pub use tch::{self, Tensor};

#[doc(inline)]
pub use self::{
    cli::Program,
    compute::{Changes, Descent, Layout, Param, Seed},
    data::{Classes, DataSettings, Splits, Table},
    federation::stages::aggregators::Aggregator,
    federation::stages::attacks::{Attack, Reach},
    federation::{Algorithm, Cohort, Group, Local, Population, Rows, Step, Trained, Weighting},
    model::{Head, Sequence, Start},
    task::{
        Classification, Content, Dataset, Example, LanguageModel, Metrics, Shared, Tagging, Tally, Trainer, Verdict,
    },
};
