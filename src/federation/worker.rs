//! What a worker does with its clients, and with its part of an evaluation.

use std::cmp::Reverse;
use std::num::NonZeroUsize;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tch::{Device, Tensor};

use super::leads::Leads;
use super::private::{PRIVATE, Private};
use super::stages::attacks::Reach;
use super::{Group, Held, Member, Memory, Method, Population, State, Store, Trained, batches};
use crate::activity::{Phase, during};
use crate::compute::all_finite;
use crate::compute::{Changes, Frozen, Plain};
use crate::task::{Evaluator, Example, Learner, Pick, Reference, Tally, Verdict};

/// On a CPU a group only saves the overhead of calls, and only while it stays in cache.
const GROUP_BYTES_ON_CPU: usize = 16 << 20;
/// A score comes with three temporaries of its size, and all four may take half of the memory that groups leave.
const BYTES_FOR_EACH_SCORE: usize = 8 * size_of::<f32>();
const MOST_SCORES_ON_GPU: usize = 1 << 28;

/// What a client's training gave, besides its uplink.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub client: usize,
    pub tally: Tally,
    pub held: Held,
    pub leads: Leads,
}

/// Where a round's uplinks go.
pub struct Inbox {
    /// Their weighted sum on the device or, if the method gathers, a row in host memory for each client of the hand.
    pub uplinks: Tensor,
    /// What is to be added to each buffer that the algorithm shares.
    pub additions: Vec<(&'static str, Tensor)>,
    /// The weighted sum of the changes in the model's statistics, in host memory.
    pub statistics: Tensor,
    /// The same of how far the private parameters lie from the server's.
    pub private: Tensor,
}

pub struct Worker<'a> {
    pub(super) learner: Learner<'a>,
    pub(super) frozen: Frozen,
    pub(super) store: Store,
    population: Population<'a>,
    pub(super) method: &'a Method,
    /// What a client keeps to itself before its first round, `[1, values]`.
    first_private: Option<Tensor>,
    group_size: usize,
    /// What a pass may take.
    room: usize,
    memory: Memory,
    evaluator: Evaluator,
    reference: Option<Reference>,
}

/// What a worker may take.
pub struct Room {
    pub group_size: Option<NonZeroUsize>,
    /// This rank's share of the total memory of each of its GPUs. Free memory would make runs unrepeatable.
    pub gpu_memory: Option<usize>,
}

impl<'a> Worker<'a> {
    pub fn new(
        mut learner: Learner<'a>,
        frozen: Frozen,
        population: Population<'a>,
        method: &'a Method,
        store: Store,
        Room { group_size, gpu_memory }: Room,
    ) -> Result<Self> {
        let (model, memory) =
            (learner.model, Memory::estimate(learner.model, learner.trainer, learner.dataset, &population, method));
        // Half of what the weights leave is kept for the scores, for libtorch's scratch space and for error in the estimate.
        let on_gpu = gpu_memory.map(|bytes| bytes.saturating_sub(memory.weights / learner.spread.devices.len()) / 2);
        // Perturbed weights are made anew for each pass, which is worth sharing among more clients.
        let shared_work =
            if method.algorithm.replay().is_some() { model.layout.trainable_values() as usize * 2 } else { 0 };
        let room = on_gpu.unwrap_or(GROUP_BYTES_ON_CPU.max(shared_work));
        let fitting = room / memory.per_client;
        // Some of libtorch's GPU kernels count a tensor's values in 32 bits.
        let fitting = fitting.min(i32::MAX as usize / model.layout.trainable_values() as usize);
        if let Some(bytes) = on_gpu {
            learner.most_scores = (bytes / BYTES_FOR_EACH_SCORE).clamp(learner.most_scores, MOST_SCORES_ON_GPU);
        }
        let first_private = |private: &Private| {
            let [values, statistics] =
                [model.starting_values()?, model.starting_statistics()?].map(|flat| flat.unsqueeze(0));
            anyhow::Ok(private.take(&model.layout.all_views(&values, None, &statistics)))
        };
        Ok(Self {
            first_private: method.private.as_ref().map(first_private).transpose()?,
            group_size: group_size.map_or(fitting.max(1), usize::from).min(model.largest_group()),
            evaluator: Evaluator::new(&learner, on_gpu)?,
            reference: Reference::new(&learner, &frozen)?,
            frozen,
            room,
            memory,
            learner,
            population,
            method,
            store,
        })
    }

    /// How many copies of the model can take this many clients' batches forward in one pass.
    pub(super) fn copies_that_fit(&self, clients: usize) -> usize {
        let weights = self.learner.model.layout.trainable_values() as usize * size_of::<f32>();
        (self.room / (clients * self.memory.per_client + weights)).max(1)
    }

    /// Trains the hand's clients in groups.
    pub(super) fn train(
        &self,
        round: usize,
        hand: &[(Member, Held)],
        leads: &Leads,
        downlink: &State,
        inbox: &Inbox,
    ) -> Result<Vec<Report>> {
        self.reference.iter().for_each(|reference| reference.learn(leads));
        self.adopt_statistics(downlink);
        // Clients of like size share a group, and within it they finish from the last to the first.
        let mut order: Vec<usize> = (0..hand.len()).collect();
        order.sort_by_key(|&place| Reverse(self.population.size(hand[place].0.client)));
        let even_size = hand.len().div_ceil(hand.len().div_ceil(self.group_size).max(1)).max(1);
        let mislabelled = Vec::from_iter(hand.iter().map(|(member, _)| self.mislabelled(member)));
        let examples: Vec<Vec<&Example>> = hand
            .iter()
            .zip(&mislabelled)
            .map(|((member, _), own)| {
                own.as_ref().map_or_else(|| self.population.examples_of(member.client).collect(), Vec::from_iter)
            })
            .collect();
        let Population { settings, seed, .. } = self.population;
        let draw = |places: &[usize]| {
            let of_member = |(owner, &place): (usize, &usize)| {
                batches::steps(settings, &examples[place], seed, [round, hand[place].0.client], owner)
            };
            let steps = Vec::from_iter(places.iter().enumerate().map(of_member));
            self.learner.expect(batches::in_order(&steps, settings.batch_size.get()));
            steps
        };
        // Each group's steps are drawn while the one before it has yet to train, so that its images are ready in time.
        let (mut drawn, mut reports) =
            (order.chunks(even_size).map(|places| (places, draw(places))).peekable(), Vec::new());
        while let Some((places, mut steps)) = drawn.next() {
            drawn.peek();
            let (members, mut leads) = (
                Vec::from_iter(places.iter().map(|&place| hand[place].clone())),
                self.refer(steps.iter_mut().flatten().flatten()),
            );
            let private = members
                .iter()
                .map(|(member, held)| self.private_of(member.client, held))
                .collect::<Result<Option<Vec<_>>>>()?;
            let (population, private) = (self.population, private.map(|rows| Tensor::cat(&rows, 0)));
            let mut group = Group {
                population,
                round,
                worker: self,
                members,
                steps,
                downlink,
                private,
                additions: &inbox.additions,
            };
            let tallies = self.train_group(&mut group, places, inbox)?;
            reports.extend(group.members.into_iter().zip(tallies).map(|((Member { client, .. }, held), tally)| {
                Report { client, tally, held, leads: std::mem::take(&mut leads) }
            }));
        }
        self.learner.collator.loader().inspect(|loader| loader.forget());
        Ok(reports)
    }

    /// `places` are its members' in the hand.
    fn train_group(&self, group: &mut Group, places: &[usize], inbox: &Inbox) -> Result<Vec<Tally>> {
        let Trained { mut changes, tallies, statistics } = self.method.train(group)?;
        let shares = Vec::from_iter(group.members.iter().map(|(member, _)| member.share));
        // A robust rule goes on without a client that diverged, and so must these.
        let add_unstaged = |moved: Tensor, sum: &Tensor| {
            Changes::whole(moved.nan_to_num(0.0, 0.0, 0.0).to(Device::Cpu)).add_to(sum, &shares)
        };
        statistics.inspect(|own| add_unstaged(own - &self.frozen.statistics, &inbox.statistics));
        if let Some((private, rows)) = self.method.private.as_ref().zip(group.private.as_ref()) {
            add_unstaged(rows - private.take(&group.downlink.views(group.layout())).to(Device::Cpu), &inbox.private);
            for ((member, held), row) in group.members.iter_mut().zip(rows.unbind(0)).filter(|(_, row)| all_finite(row))
            {
                held.insert(
                    PRIVATE.to_owned(),
                    self.store.write(member.client, PRIVATE, group.round, &row, &private.layout)?,
                );
            }
        }
        if self.method.gathers() {
            places
                .iter()
                .zip(changes.dense().unbind(0))
                .for_each(|(&place, row)| inbox.uplinks.get(place as i64).copy_(&row));
        } else {
            changes.add_to(&inbox.uplinks, &shares);
        }
        Ok(tallies)
    }

    /// What the client keeps to itself, `[1, values]` in host memory.
    fn private_of(&self, client: usize, held: &Held) -> Result<Option<Tensor>> {
        match self.method.private.as_ref().zip(held.get(PRIVATE)) {
            Some((private, &version)) => {
                Ok(Some(self.store.read(client, PRIVATE, version, &private.layout)?.unsqueeze(0)))
            }
            None => Ok(self.first_private.as_ref().map(Tensor::shallow_clone)),
        }
    }

    /// Scores a client's own model, or else the state's, on these examples.
    pub(super) fn evaluate_personal(
        &self,
        client: usize,
        held: Option<&Held>,
        examples: Vec<&Example>,
        state: &State,
    ) -> Result<Tally> {
        let mut own = state.to(state.values.device());
        if let Some((name, &version)) = self.method.algorithm.personal().and_then(|name| held?.get_key_value(name)) {
            own.values = self.store.read(client, name, version, &self.learner.model.layout)?;
        }
        // A client that has not trained yet is scored as any newcomer would be, by the server's model.
        if let Some((private, held)) = self.method.private.as_ref().zip(held.filter(|held| held.contains_key(PRIVATE)))
        {
            own.values = own.values.copy();
            own.statistics().map(Tensor::copy).into_iter().for_each(|statistics| own.set_statistics(statistics));
            self.private_of(client, held)?.inspect(|row| private.put(row, &own.views(&self.learner.model.layout)));
        }
        Ok(self.evaluate(&[examples], &own)?.remove(0))
    }

    fn adopt_statistics(&self, state: &State) {
        state.statistics().inspect(|statistics| self.frozen.statistics.shallow_clone().copy_(statistics));
    }

    /// Gives one tally for each set of examples.
    pub(super) fn evaluate(&self, sets: &[Vec<&Example>], state: &State) -> Result<Vec<Tally>> {
        self.adopt_statistics(state);
        let (learner, mut tallies) = (&self.learner, vec![Tally::default(); sets.len()]);
        let of_set =
            |(owner, set): (usize, &Vec<_>)| Vec::from_iter(set.iter().map(|&example| Pick::new(example, None, owner)));
        let mut picks: Vec<Pick> = sets.iter().enumerate().flat_map(of_set).collect();
        self.refer(picks.iter_mut());
        let weights = Plain::new(&learner.model.layout, &self.frozen, &state.values.to(learner.device));
        let count = |pick: &Pick, verdict: Verdict| learner.count(pick.example, &verdict, &mut tallies[pick.owner]);
        during(Phase::Evaluation, || self.evaluator.assess(learner, &picks, &weights, count))?;
        Ok(tallies)
    }

    /// Gives pairs their first leads, and says which of those are new.
    fn refer<'p, 'e: 'p>(&self, picks: impl Iterator<Item = &'p mut Pick<'e>>) -> Leads {
        self.reference
            .as_ref()
            .map(|reference| reference.fill(&self.learner, &self.evaluator, picks.collect()))
            .unwrap_or_default()
    }

    fn mislabelled(&self, member: &Member) -> Option<Vec<Example>> {
        let Learner { trainer, model, .. } = self.learner;
        let examples =
            self.population.examples_of(member.client).map(|example| trainer.mislabel(example, model.outputs));
        (member.attacks && self.method.attack(Reach::Labels).is_some()).then(|| examples.collect())
    }
}
