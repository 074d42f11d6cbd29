//! The [`Trainer`] trait, one file for each task, and the driver of a pass.

mod batch;
mod evaluation;
mod example;
mod kinds;
mod learner;
mod loader;
mod metrics;
mod moments;
mod reference;
mod scoring;
mod shared;
mod text;

use anyhow::Result;
use image::RgbImage;
use serde_json::Value;
use tch::Tensor;

pub use self::batch::{Batch, Collator, Pick};
pub use self::evaluation::Evaluator;
pub use self::example::{Content, Dataset, Example, Question};
pub use self::kinds::{Classification, LanguageModel, Tagging, registry};
pub use self::learner::{Learner, Outcome, Verdict};
pub use self::metrics::{Metrics, Tally};
pub use self::reference::Reference;
pub use self::shared::Shared;
pub use self::text::{prompts_of, table_of_prompts};
use crate::compute::{Seed, cross_entropy};
use crate::data::{Bounds, Object};
use crate::data::{Classes, DataSettings};
use crate::model::{GenerationSettings, Head, Start};

/// What is particular to a task. Batches, groups, backward passes and ranks are the engine's business.
pub trait Trainer {
    /// Reads the data and turns its rows into examples, once, on rank 0. It writes the settings that it infers back
    /// to `data`.
    fn prepare(&self, data: &mut DataSettings, model: &Start, seed: Seed) -> Result<Dataset>;

    /// What the model is to score.
    fn head(&self, dataset: &Dataset) -> Head;

    /// The loss of each position, from its scores `[positions, outputs]` and its target.
    fn loss(&self, scores: &Tensor, targets: &Tensor) -> Tensor {
        cross_entropy(scores, targets)
    }

    /// The class of each position, or `None` if the task's metrics need only the loss.
    fn predict(&self, scores: &Tensor) -> Option<Tensor> {
        Some(scores.argmax(1, false))
    }

    /// What has a loss.
    fn objective(&self) -> Objective<'_> {
        Objective::Positions
    }

    /// Present if evaluation also has the model answer each example's question.
    fn generation(&self) -> Option<&GenerationSettings> {
        None
    }

    /// Sets its own defaults in an experiment as the user wrote it, which has not been checked yet.
    fn fill_in(&self, _experiment: &mut Value) {}

    /// The example as a client that flips labels has it. The last of the model's `outputs` becomes the first.
    fn mislabel(&self, example: &Example, outputs: usize) -> Example {
        Example::new(
            example.content.clone(),
            example.targets.iter().map(|target| outputs as u32 - 1 - target).collect(),
        )
    }

    /// Adds one evaluated example to the counts that [`Self::metrics`] reads.
    fn count(&self, _example: &Example, _verdict: &Verdict, _classes: &Classes, _tally: &mut Tally) {}

    /// The task's own metrics of a whole split, the most telling first.
    fn metrics(&self, tally: &Tally, classes: &Classes) -> Metrics;

    /// What a file of predictions says of an example, as an object, besides its row and its loss.
    fn describe(&self, _example: &Example, _verdict: &Verdict, _classes: &Classes) -> Value {
        Value::Null
    }

    /// A picture of what the model made of the example with this number, if the task draws one.
    fn illustrate(
        &self,
        _number: usize,
        _example: &Example,
        _verdict: &Verdict,
        _classes: &Classes,
    ) -> Result<Option<RgbImage>> {
        Ok(None)
    }
}

/// What has a loss.
#[derive(Clone, Copy)]
pub enum Objective<'a> {
    /// Each position, by [`Trainer::loss`]. A step descends their mean.
    Positions,
    /// Each example, which is two sequences of which the first is to be preferred.
    Pairs(&'a dyn PairLoss),
    /// Each example, which is a scene. A step descends their sum.
    Scenes(&'a dyn SceneLoss),
}

impl Objective<'_> {
    pub fn has_pairs(self) -> bool {
        matches!(self, Self::Pairs(_))
    }
}

/// Boxes are in the pixels of the square that the model sees, which has this `side`.
pub trait SceneLoss {
    /// Each image's loss, from its scores `[images, anchors, outputs]`. They come in equal batches, whose first rows
    /// have these objects and whose others are filling.
    fn losses(&self, scores: &Tensor, batches: &[Vec<&[Object]>], side: u32) -> Tensor;

    /// The objects that one image's scores show.
    fn find(&self, scores: &Tensor, side: u32) -> Vec<Found>;
}

/// An object that a model sees.
#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub bounds: Bounds,
    pub class: u32,
    pub confidence: f32,
}

pub trait PairLoss {
    /// Each pair's margin and loss. Its gain is the log-probability of its first sequence less that of its second, less
    /// the same difference under the model that the run started from.
    fn margins_and_losses(&self, gains: &Tensor) -> [Tensor; 2];
}
