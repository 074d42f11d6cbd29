//! An estimate of a rank's memory, from which the group size follows.

use super::client::ClientSettings;
use crate::data::Split;
use crate::model::Model;
use crate::task::{Dataset, Example};

/// What a process takes with libtorch loaded and nothing else.
const RUNTIME_BYTES: usize = 380 << 20;

/// In bytes.
#[derive(Clone, Copy)]
pub struct Memory {
    /// Host memory that every rank needs for the program and the data.
    pub base: usize,
    /// On rank 0: the model before and after a round, and the clients' sum.
    pub aggregation: usize,
    /// On a worker's device: the frozen weights, the round's model and the clients' sum.
    pub weights: usize,
    /// On a worker's device, for each client of a group: values, gradients, optimizer and a batch of the longest example.
    pub per_client: usize,
}

impl Memory {
    pub fn estimate(model: &Model, dataset: &Dataset, settings: &ClientSettings) -> Self {
        let bytes = |values: usize| values.saturating_mul(size_of::<f32>());
        let (trainable, frozen) = (model.layout.trainable_values() as usize, model.layout.frozen_values() as usize);
        let train = dataset.examples.get(Split::Train);
        let longest = train.iter().map(|example| model.footprint.of(example.rows())).max().unwrap_or(0);
        let activations = longest.saturating_mul(settings.batch_size.get().min(train.len()));
        let splits = [Split::Train, Split::Validation, Split::Test];
        Self {
            base: RUNTIME_BYTES
                + splits.iter().flat_map(|&split| dataset.examples.get(split)).map(Example::bytes).sum::<usize>(),
            aggregation: bytes(3 * trainable),
            weights: bytes(frozen + 2 * trainable),
            per_client: bytes(trainable * (2 + settings.descent().buffers()) + activations),
        }
    }
}
