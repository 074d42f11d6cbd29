//! An estimate of a rank's memory, from which the group size follows.

use super::{Method, Population};
use crate::data::Split;
use crate::model::Model;
use crate::task::{Dataset, Example, Trainer};

/// What a process takes with libtorch loaded and nothing else.
const RUNTIME_BYTES: usize = 380 << 20;

/// In bytes.
#[derive(Clone, Copy)]
pub struct Memory {
    /// Host memory that every rank needs for the program and the data.
    pub base: usize,
    /// On rank 0: the server's state before and after a round, and the uplinks.
    pub aggregation: usize,
    /// On a worker's device: the frozen weights, the round's model and the clients' sum.
    pub weights: usize,
    /// On a worker's device, for each client of a group: values, gradients, optimizer and a batch of the longest example.
    pub per_client: usize,
    /// On disk: the state of as many clients as the run can visit.
    pub disk: usize,
}

impl Memory {
    pub fn estimate(
        model: &Model,
        trainer: &dyn Trainer,
        dataset: &Dataset,
        population: &Population,
        method: &Method,
    ) -> Self {
        let (settings, descent) = (population.settings, population.descent());
        let (shared, kept, cohort) =
            (method.algorithm.shared().len(), method.kept(&descent), population.clients.per_round);
        let bytes = |values: usize| values.saturating_mul(size_of::<f32>());
        let (trainable, references) =
            (model.layout.trainable_values() as usize, usize::from(trainer.objective().has_pairs()));
        let train = dataset.examples.get(Split::Train);
        let longest = train.iter().map(|example| model.activation_bytes(example.rows())).max().unwrap_or(0);
        let activations = longest.saturating_mul(settings.batch_size.get().min(train.len()));
        let splits = [Split::Train, Split::Validation, Split::Test];
        let memory = Self {
            base: RUNTIME_BYTES
                + splits.iter().flat_map(|&split| dataset.examples.get(split)).map(Example::bytes).sum::<usize>(),
            aggregation: bytes(
                trainable * (3 + 3 * shared + 2 * method.server.buffers() + if method.gathers() { cohort } else { 0 }),
            ),
            weights: model.frozen_bytes() + bytes(trainable * (2 + 2 * shared + references)),
            per_client: bytes(trainable * (2 + descent.buffers() + 2 * kept)) + activations,
            disk: bytes(trainable * kept)
                .saturating_mul(population.count().min(cohort.saturating_mul(population.rounds))),
        };
        let Some(replay) = method.algorithm.replay() else { return memory };
        // Each rank has one state, and a client that takes several steps has a copy of it. No activation is kept.
        let (state, steps) = (bytes(trainable * (1 + replay.buffers(&descent).len())), replay.shape(1, population)[0]);
        Self {
            aggregation: state,
            weights: model.frozen_bytes() + state * steps.min(2) + bytes(trainable * references),
            per_client: (activations / if model.forgets_activations() { 2 } else { model.body.len() }).max(1),
            ..memory
        }
    }
}
