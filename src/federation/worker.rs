//! What a worker does with its clients, and with its part of an evaluation.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::num::NonZeroUsize;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::algorithms::Algorithm;
use super::batches;
use super::cohort::Population;
use super::memory::Memory;
use crate::compute::{Frozen, Optimizer, Plain, Replicas};
use crate::data::Split;
use crate::task::{Example, Learner, Pick, Tally};

/// On a CPU a group only saves the overhead of calls, and only while it stays in cache.
const GROUP_BYTES_ON_CPU: usize = 16 << 20;
/// The activations of one stage of an evaluation batch.
const EVALUATION_BYTES_ON_CPU: usize = 32 << 20;

/// A score comes with three temporaries of its size, and all four may take half of the memory that groups leave.
const BYTES_FOR_EACH_SCORE: usize = 8 * size_of::<f32>();
const MOST_SCORES_ON_GPU: usize = 1 << 28;

/// A client's part in a round.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Assignment {
    pub client: usize,
    /// Its weight in the mean.
    pub share: f32,
}

pub struct Worker<'a> {
    pub(super) learner: Learner<'a>,
    population: Population<'a>,
    frozen: Frozen,
    group_size: usize,
    evaluation_values: usize,
}

impl<'a> Worker<'a> {
    /// `gpu_memory` is this rank's share of the device's total. Free memory would make runs unrepeatable.
    pub fn new(
        mut learner: Learner<'a>,
        population: Population<'a>,
        group_size: Option<NonZeroUsize>,
        gpu_memory: Option<usize>,
    ) -> Result<Self> {
        let (model, memory) = (learner.model, Memory::estimate(learner.model, learner.dataset, population.settings));
        // Half of what the weights leave is kept for the scores, for libtorch's scratch space and for error in the estimate.
        let on_gpu = gpu_memory.map(|bytes| bytes.saturating_sub(memory.weights) / 2);
        let fitting = on_gpu.unwrap_or(GROUP_BYTES_ON_CPU) / memory.per_client;
        // Some of libtorch's GPU kernels count a tensor's values in 32 bits.
        let fitting = fitting.min(i32::MAX as usize / model.layout.trainable_values() as usize);
        if let Some(bytes) = on_gpu {
            learner.most_scores = (bytes / BYTES_FOR_EACH_SCORE).clamp(learner.most_scores, MOST_SCORES_ON_GPU);
        }
        Ok(Self {
            frozen: model.frozen_weights(learner.device)?,
            group_size: group_size.map_or(fitting.max(1), usize::from),
            evaluation_values: on_gpu.map_or(EVALUATION_BYTES_ON_CPU, |bytes| (bytes / 4).min(1 << 30))
                / size_of::<f32>()
                * model.body.len(),
            learner,
            population,
        })
    }

    /// Trains the clients in groups, adds their uplinks to `sum`, and gives each one's tally.
    pub(super) fn train(
        &self,
        algorithm: &dyn Algorithm,
        round: usize,
        assignments: &[Assignment],
        downlink: &Tensor,
        sum: &Tensor,
    ) -> Vec<(usize, Tally)> {
        let Population { settings, seed, .. } = self.population;
        // Clients of like size share a group, and within it they finish from the last to the first.
        let mut assignments = assignments.to_vec();
        assignments.sort_by_key(|assignment| Reverse(self.population.partition[assignment.client].len()));
        let even_size = assignments.len().div_ceil(assignments.len().div_ceil(self.group_size).max(1)).max(1);
        let train_group = |members: &[Assignment]| {
            let steps_of = |&Assignment { client, .. }: &Assignment| {
                batches::steps(settings, self.population.examples_of(client).collect(), seed, [round, client])
            };
            let group = Group { worker: self, members, steps: members.iter().map(steps_of).collect() };
            let clients: Vec<usize> = members.iter().map(|member| member.client).collect();
            clients.into_iter().zip(algorithm.train(&group, downlink, sum))
        };
        assignments.chunks(even_size).flat_map(train_group).collect()
    }

    /// Scores every `workers`th example of the split, from number `worker` on.
    pub(super) fn evaluate(&self, split: Split, [worker, workers]: [usize; 2], values: &Tensor) -> Tally {
        let Learner { model, dataset, .. } = self.learner;
        let weights = Plain::new(&model.layout, &self.frozen, values);
        let mut examples: Vec<&Example> = dataset.examples.get(split).iter().skip(worker).step_by(workers).collect();
        examples.sort_by_key(|example| Reverse(example.rows()));
        let (mut rest, mut tallies) = (&examples[..], Vec::new());
        while let Some(longest) = rest.first() {
            let count = (self.evaluation_values / model.footprint.of(longest.rows())).clamp(1, rest.len());
            let picks = rest.split_off(..count).into_iter().flatten().map(|example| Pick { example, key: 0 }).collect();
            tallies.extend(self.learner.tally(&[self.learner.evaluate(vec![picks], &weights)]));
        }
        tallies.iter().sum()
    }
}

/// Clients that train in the same passes, each with its own copy of the trainable values.
pub struct Group<'a> {
    worker: &'a Worker<'a>,
    members: &'a [Assignment],
    /// For each member, the examples of each step. No member has more steps than the one before it.
    steps: Vec<Vec<Vec<Pick<'a>>>>,
}

impl<'a> Group<'a> {
    pub fn shares(&self) -> Vec<f32> {
        self.members.iter().map(|member| member.share).collect()
    }

    /// Takes every member's local steps from `start`, and gives where they ended and what they scored on the way.
    pub fn descend(&self, start: &'a Tensor) -> (Replicas<'a>, Vec<Tally>) {
        let Worker { learner, frozen, population, .. } = self.worker;
        let (descent, batch_size) = (population.settings.descent(), population.settings.batch_size.get());
        let rows = descent.leaves_unused_values().then(|| self.tokens_read());
        let replicas = Replicas::new(&learner.model.layout, frozen, start, self.members.len(), rows.as_deref());
        let mut optimizer = Optimizer::new(descent, replicas.values());
        let (mut active, mut outcomes) = (replicas.first(self.members.len()), Vec::new());
        for step in 0..self.steps[0].len() {
            let picks: Vec<&Vec<Pick>> = self.steps.iter().map_while(|steps| steps.get(step)).collect();
            if picks.len() < active.clients() {
                active = replicas.first(picks.len());
            }
            let positions = |picks: &[Pick]| picks.iter().map(|pick| pick.example.targets.len()).sum::<usize>();
            let scales: Vec<f32> = picks.iter().map(|picks| 1.0 / positions(picks) as f32).collect();
            for batch in 0..picks.iter().map(|picks| picks.len().div_ceil(batch_size)).max().unwrap_or(0) {
                let clients =
                    picks.iter().map(|picks| picks.chunks(batch_size).nth(batch).unwrap_or_default().to_vec());
                outcomes.push(learner.learn(clients.collect(), &active, &scales));
            }
            let (values, gradients) = active.finish_step();
            optimizer.step(values, gradients);
        }
        (replicas, learner.tally(&outcomes))
    }

    /// For each member, the distinct token ids of all its steps, ascending.
    fn tokens_read(&self) -> Vec<Vec<u32>> {
        let of_member = |steps: &Vec<Vec<Pick>>| {
            let sequences = steps.iter().flatten().flat_map(|pick| pick.example.sequences());
            sequences.flat_map(|sequence| &sequence.tokens).copied().collect::<BTreeSet<u32>>().into_iter().collect()
        };
        self.steps.iter().map(of_member).collect()
    }
}
