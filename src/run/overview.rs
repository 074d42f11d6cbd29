//! The figures of a run that are known before it starts.

use super::plan::{Parts, Plan};
use crate::data::Split;
use crate::federation::{Memory, Traffic};

pub struct Overview {
    pub rounds: usize,
    /// Those that the run folder holds already.
    pub rounds_done: usize,
    pub examples: [(Split, usize); 3],
    /// Of each split that has its own.
    pub rows: [Option<usize>; 3],
    /// How many validation examples, and how many test examples, are training examples too.
    pub overlaps: [(Split, usize); 2],
    pub classes: Vec<String>,
    pub clients: usize,
    pub clients_per_round: usize,
    /// The least, median and most examples that a client has.
    pub client_sizes: [usize; 3],
    pub trainable_values: usize,
    pub frozen_values: usize,
    /// Of a round's whole cohort.
    pub traffic: Traffic,
    pub memory: Memory,
    /// The noise multiplier, the epsilon of the whole run if there is noise, and delta.
    pub privacy: Option<(f64, Option<f64>, f64)>,
}

impl Overview {
    pub(super) fn new(plan: &Plan, Parts { method, model, trainer }: &Parts, rounds_done: usize) -> Self {
        let (population, trainable_values) = (plan.population(), model.layout.trainable_values() as usize);
        let mut sizes: Vec<usize> = plan.clients.train.iter().map(Vec::len).collect();
        sizes.sort_unstable();
        Self {
            rounds: plan.experiment.rounds.get(),
            rounds_done,
            examples: [Split::Train, Split::Validation, Split::Test]
                .map(|split| (split, plan.dataset.examples.get(split).len())),
            rows: plan.dataset.examples.rows,
            overlaps: [Split::Validation, Split::Test].map(|split| (split, plan.dataset.overlap(split))),
            classes: plan.dataset.classes.predictable().to_vec(),
            clients: sizes.len(),
            clients_per_round: plan.clients.per_round,
            client_sizes: [0, sizes.len() / 2, sizes.len() - 1].map(|place| sizes[place]),
            trainable_values,
            frozen_values: model.layout.frozen_values() as usize,
            traffic: method.usual_traffic(trainable_values, &population),
            memory: Memory::estimate(model, &**trainer, &plan.dataset, &population, method),
            privacy: method.privacy.as_ref().map(|privacy| {
                (privacy.noise_multiplier, privacy.epsilon(population.rounds), privacy.settings.delta.0)
            }),
        }
    }
}
