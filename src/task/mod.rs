//! The [`Trainer`] trait, and one file for each task: rows to examples, head, loss and metrics.

mod batch;
mod classification;
mod entities;
mod example;
mod language_model;
mod learner;
mod tagging;
mod tally;
mod text;

use anyhow::Result;
use tch::{Reduction, Tensor};

pub use batch::{Batch, Collator, Pick};
pub use example::{Content, Dataset, Example};
pub use learner::{Learner, Outcome};
pub use tally::{Metrics, Tally};

use crate::compute::Seed;
use crate::data::{Classes, DataSettings};
use crate::model::{Head, Pretrained};
use crate::settings::Registry;

/// What is particular to a task. Batches, groups, backward passes and ranks are the engine's business.
pub trait Trainer {
    /// Reads the data and turns its rows into examples, once, on rank 0. It writes the settings that it infers back
    /// to `data`. `model` is `None` for a built-in model.
    fn prepare(&self, data: &mut DataSettings, model: Option<&Pretrained>, seed: Seed) -> Result<Dataset>;

    fn head(&self, classes: &Classes) -> Head;

    /// The loss of each position, from its scores `[positions, outputs]` and its target.
    fn loss(&self, scores: &Tensor, targets: &Tensor) -> Tensor {
        scores.cross_entropy_loss(targets, None::<Tensor>, Reduction::None, -100, 0.0)
    }

    /// The class of each position, or `None` if the task's metrics need only the loss.
    fn predict(&self, scores: &Tensor) -> Option<Tensor> {
        Some(scores.argmax(1, false))
    }

    /// The example as a client that flips labels has it. The last of the model's `outputs` becomes the first.
    fn mislabel(&self, example: &Example, outputs: usize) -> Example {
        let targets = example.targets.iter().map(|target| outputs as u32 - 1 - target).collect();
        Example { content: example.content.clone(), targets }
    }

    /// Adds one evaluated example to the counts that [`Self::metrics`] reads.
    fn count(&self, _targets: &[u32], _predictions: &[u32], _classes: &Classes, _tally: &mut Tally) {}

    /// The task's own metrics of a whole split, the most telling first.
    fn metrics(&self, tally: &Tally, classes: &Classes) -> Metrics;
}

/// The tasks that an experiment may name.
pub fn registry() -> Registry<dyn Trainer> {
    Registry::<dyn Trainer>::empty()
        .with("classification", |task: classification::Classification| Box::new(task))
        .with("lm", |task: language_model::LanguageModel| Box::new(task))
        .with("tagging", |task: tagging::Tagging| Box::new(task))
}
