//! What an algorithm works with on a worker: clients that train in the same passes.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use tch::Tensor;

use super::cohort::Member;
use super::gradients;
use super::population::Population;
use super::private::Private;
use super::state::State;
use super::store::Held;
use super::worker::Worker;
use crate::activity;
use crate::compute::{Active, Changes, Layout, LossScale, Optimizer, Replicas, add_scaled, upload};
use crate::task::{Pick, Tally};

/// A tensor with a row for each member is in the order of [`Self::clients`].
pub struct Group<'a> {
    /// All the clients, and how they train.
    pub population: Population<'a>,
    /// From 1.
    pub round: usize,
    pub(super) worker: &'a Worker<'a>,
    pub(super) members: Vec<(Member, Held)>,
    /// For each member, the examples of each step. No member has more steps than the one before it.
    pub(super) steps: Vec<Vec<Vec<Pick<'a>>>>,
    /// The round's model.
    pub downlink: &'a State,
    /// `[members, values]`: what each keeps to itself, if the algorithm has such parameters.
    pub(super) private: Option<Tensor>,
    /// What the round adds to each shared buffer.
    pub(super) additions: &'a [(&'static str, Tensor)],
}

/// Which rows of the token table a client holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    /// Those of its own tokens. This is right if a value whose gradient is always zero stays where it is.
    Touched,
    All,
}

/// What a group's training gave.
pub struct Trained {
    /// The uplinks.
    pub changes: Changes,
    /// One for each member: its losses, as its steps met them.
    pub tallies: Vec<Tally>,
    /// `[members, statistics]`: where each left those of the model's batch norms. They are averaged, and pass no stage.
    pub statistics: Option<Tensor>,
}

impl Group<'_> {
    /// The members' ids.
    pub fn clients(&self) -> impl Iterator<Item = usize> {
        self.members.iter().map(|(member, _)| member.client)
    }

    /// The model's parameters, and their places in a flat buffer.
    pub fn layout(&self) -> &Layout {
        &self.worker.learner.model.layout
    }

    /// `[members, 1]`, on the device.
    pub fn column(&self, of_client: impl Fn(usize) -> f64) -> Tensor {
        upload(
            &Vec::from_iter(self.clients().map(|client| of_client(client) as f32)),
            &[-1, 1],
            self.worker.learner.device,
        )
    }

    /// Gives each member a copy of the round's model, and a fresh optimizer.
    pub fn begin(&self, rows: Rows) -> Local<'_> {
        let (Worker { learner, frozen, .. }, descent) = (self.worker, self.population.descent());
        let keeps_table = self.private().is_some_and(|(private, _)| private.has_lookup);
        let rows =
            (rows == Rows::Touched && descent.leaves_unused_values() && !keeps_table).then(|| self.tokens_read());
        let replicas =
            Replicas::new(&learner.model.layout, frozen, &self.downlink.values, self.members.len(), rows.as_deref());
        self.private().inspect(|(private, rows)| private.put(rows, &replicas.own(self.members.len())));
        Local {
            group: self,
            optimizer: Optimizer::new(descent, self.layout(), replicas.values()),
            replicas,
            earlier_steps: 0,
        }
    }

    /// A buffer that the algorithm shares, as the server sent it.
    pub fn shared(&self, name: &str) -> &Tensor {
        &self.downlink.buffers[name]
    }

    /// Has the server add each member's row, times `factor`, to a shared buffer.
    pub fn add_to_shared(&self, name: &str, rows: &Tensor, factor: f64) {
        let (_, addition) =
            self.additions.iter().find(|(shared, _)| *shared == name).expect("the algorithm shares this buffer");
        Changes::whole(rows.shallow_clone()).add_to(addition, &vec![factor as f32; self.members.len()]);
    }

    /// `[members, values]`: what each member last remembered under this name, or zeros.
    pub fn recall(&self, name: &str) -> Result<Tensor> {
        self.recall_or(name, Tensor::zeros_like)
    }

    /// As [`Self::recall`]. For a member that has nothing yet, `first` makes a row of the round's values.
    pub fn recall_or(&self, name: &str, first: impl Fn(&Tensor) -> Tensor) -> Result<Tensor> {
        let Worker { learner, store, .. } = self.worker;
        let of_member = |(member, held): &(Member, Held)| match held.get(name) {
            Some(&version) => Ok(store.read(member.client, name, version, &learner.model.layout)?.to(learner.device)),
            None => Ok(first(&self.downlink.values)),
        };
        let rows: Vec<Tensor> = self.members.iter().map(of_member).collect::<Result<_>>()?;
        Ok(if let [only] = &rows[..] { only.unsqueeze(0) } else { Tensor::stack(&rows, 0) })
    }

    /// Keeps each member's row for its next round. The name must be among those that the method keeps.
    pub fn remember(&mut self, name: &str, rows: &Tensor) -> Result<()> {
        let Worker { learner, store, .. } = self.worker;
        for ((member, held), row) in self.members.iter_mut().zip(rows.unbind(0)) {
            held.insert(name.to_owned(), store.write(member.client, name, self.round, &row, &learner.model.layout)?);
        }
        Ok(())
    }

    fn private(&self) -> Option<(&Private, &Tensor)> {
        self.worker.method.private.as_ref().zip(self.private.as_ref())
    }

    /// For each member, the distinct token ids of all its steps, ascending.
    fn tokens_read(&self) -> Vec<Vec<u32>> {
        let of_member = |steps: &Vec<Vec<Pick>>| {
            let sequences = steps.iter().flatten().flat_map(|pick| pick.example.sequences());
            let tokens = sequences.flat_map(|sequence| &sequence.tokens).chain(self.worker.learner.model.words());
            tokens.copied().collect::<BTreeSet<u32>>().into_iter().collect()
        };
        self.steps.iter().map(of_member).collect()
    }
}

/// A group's local training.
pub struct Local<'a> {
    group: &'a Group<'a>,
    replicas: Replicas<'a>,
    optimizer: Optimizer,
    /// The steps that the optimizer has behind it, if its buffers were brought back.
    pub earlier_steps: usize,
}

impl Local<'_> {
    /// `[members, values held]`.
    pub fn values(&self) -> Tensor {
        self.replicas.unpadded(self.replicas.values())
    }

    /// The optimizer's, each like [`Self::values`].
    pub fn buffers(&self) -> Vec<Tensor> {
        self.optimizer.buffers.iter().map(|buffer| self.replicas.unpadded(buffer)).collect()
    }

    /// Computes the gradient of each local step, and has `step` take it.
    pub fn descend(self, step: impl Fn(&Step)) -> Trained {
        let (Group { worker, population, round, steps, .. }, replicas) = (self.group, &self.replicas);
        let (learner, batch_size) = (&worker.learner, population.settings.batch_size.get());
        let mut loss_scales =
            Vec::from_iter(steps.iter().filter_map(|_| LossScale::for_precision(learner.model.precision)));
        let rates: Vec<Vec<f64>> = self.group.clients().map(|client| population.rates(*round, client)).collect();
        let (mut active, mut outcomes) = (replicas.first(steps.len()), Vec::new());
        for number in 0..steps[0].len() {
            let picks: Vec<&Vec<Pick>> = steps.iter().map_while(|steps| steps.get(number)).collect();
            if picks.len() < active.clients() {
                active = replicas.first(picks.len());
            }
            gradients::of_step(learner, &picks, batch_size, &active, &mut loss_scales, &mut outcomes);
            let mut first = 0;
            activity::advance(picks.iter().map(|own| own.len()).sum());
            for alike in rates[..picks.len()].chunk_by(|a, b| a[number] == b[number]) {
                step(&Step {
                    number,
                    rate: alike[0][number],
                    members: first..first + alike.len(),
                    local: &self,
                    active: &active,
                });
                first += alike.len();
            }
        }
        let mut tallies = vec![Tally::default(); steps.len()];
        learner.tally(&outcomes, &mut tallies);
        if let Some((private, rows)) = self.group.private() {
            // What the members keep has no part in their changes.
            let own = replicas.own(steps.len());
            rows.shallow_clone().copy_(&private.take(&own));
            private.put(&private.take(&self.group.downlink.views(self.group.layout())), &own);
        }
        let statistics = Some(self.replicas.statistics.shallow_clone()).filter(|own| own.numel() > 0);
        Trained { changes: self.replicas.into_changes(), tallies, statistics }
    }
}

/// One local step of members that have the same rate. Their gradients are known, and their values have not moved yet.
pub struct Step<'a> {
    /// From 0.
    pub number: usize,
    /// The learning rate.
    pub rate: f64,
    members: Range<usize>,
    local: &'a Local<'a>,
    active: &'a Active,
}

impl Step<'_> {
    /// Moves the values as the client's optimizer does.
    pub fn take(&self) {
        let Local { group, replicas, optimizer, earlier_steps } = self.local;
        if group.population.descent().is_plain() && self.members.len() == self.active.clients() {
            return self.active.descend(self.rate);
        }
        optimizer.step(
            self.members.clone(),
            [replicas.values(), self.active.gradients()],
            self.rate,
            earlier_steps + self.number,
        );
    }

    /// Adds `rows`, times `factor`, to the gradient. `rows` is like [`Local::values`].
    pub fn add_to_gradient(&self, rows: &Tensor, factor: f64) {
        add_scaled(&self.own(self.active.gradients()), &self.own(rows), factor);
    }

    /// Adds `rows`, times `factor`, to the values themselves.
    pub fn add_to_values(&self, rows: &Tensor, factor: f64) {
        add_scaled(&self.own(self.local.replicas.values()), &self.own(rows), factor);
    }

    fn own(&self, rows: &Tensor) -> Tensor {
        self.local.replicas.unpadded(rows).slice(0, self.members.start as i64, self.members.end as i64, 1)
    }
}
