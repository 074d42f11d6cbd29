//! The round. Rank 0 gives orders, and every rank, rank 0 too, carries each one out through the same code.

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use super::cohort::deal;
use super::leads::Leads;
use super::split::Effort;
use super::worker::{Inbox, Report, Worker};
use super::{Cohort, Held, Index, Journal, Member, Method, Population, State, Traffic};
use crate::activity::{self, Phase, during};
use crate::cluster::World;
use crate::compute::{Calls, count_calls};
use crate::compute::{all_finite, download, host_values};
use crate::data::Split;
use crate::model::Model;
use crate::task::{Example, Tally};

/// Rounds between two checks that ranks which replay still have the same values.
const ROUNDS_A_CHECK: usize = 20;

/// One worker's clients, in ascending order.
type Hand = Vec<(Member, Held)>;

#[derive(Serialize, Deserialize)]
enum Order {
    /// Take rank 0's trainable values, and the buffers that the algorithm shares.
    Receive,
    /// Take the model's starting values from its files.
    Begin,
    /// Move the state by a round's aggregated scalars.
    Replay {
        round: usize,
        scalars: Vec<f32>,
    },
    Train {
        round: usize,
        hands: Vec<Hand>,
        /// Those that not all workers know yet.
        leads: Leads,
    },
    Evaluate(Split),
    /// Each client's own validation data.
    EvaluateClients,
    /// The same, with each client's own model.
    EvaluatePersonal(Index),
    Finish,
}

/// What a round's training gave.
pub struct Round {
    pub cohort: Cohort,
    /// One for each member.
    pub tallies: Vec<Tally>,
    /// The clients whose uplinks were not finite.
    pub discarded: Vec<usize>,
    pub traffic: Traffic,
    /// What the members remember now.
    pub held: Index,
    /// Of each party of a split model.
    pub efforts: Vec<Effort>,
}

/// What rank 0's loop over the rounds drives.
pub trait Rounds {
    /// Trains round number `round`, and moves the model.
    fn train(&mut self, round: usize) -> Result<Round>;

    fn evaluate(&mut self, split: Split) -> Result<Tally>;

    /// One tally for each client that has validation data.
    fn evaluate_clients(&mut self) -> Result<Vec<Tally>>;

    /// The same for the clients' own models, if they have such.
    fn evaluate_personal(&mut self) -> Result<Vec<Tally>> {
        Ok(Vec::new())
    }

    fn state(&self) -> &State;

    /// Lets the other ranks go.
    fn finish(self) -> Result<()>;
}

/// One rank's part in the run.
pub struct Federation<'a> {
    world: &'a World,
    population: Population<'a>,
    method: &'a Method,
    model: &'a Model,
    /// Present if the algorithm's rounds are replayed.
    journal: Option<Journal<'a>>,
    /// Absent on rank 0, unless it is the only rank.
    worker: Option<Worker<'a>>,
    /// On the worker's device, unless there is none or rounds are replayed.
    state: State,
    /// Only rank 0 has it.
    index: Index,
    new_leads: Leads,
    /// What the workers were last sent, unless the model has moved since.
    sent: Option<Sent>,
}

#[derive(Clone, Copy, PartialEq)]
enum Sent {
    Model,
    /// The moving average.
    Result,
}

impl<'a> Federation<'a> {
    /// Only rank 0's `state` counts; the others' values need only be of the right size.
    pub fn new(
        world: &'a World,
        population: Population<'a>,
        method: &'a Method,
        model: &'a Model,
        worker: Option<Worker<'a>>,
        state: &State,
        index: Index,
    ) -> Result<Self> {
        let journal = method.algorithm.replay().map(|replay| Journal::new(replay, &model.layout, population));
        let mut state =
            state.to(worker.as_ref().filter(|_| journal.is_none()).map_or(Device::Cpu, |worker| worker.learner.device));
        for (name, initial) in method.sent_buffers(&population.descent()) {
            drop(state.update(name, initial, Tensor::shallow_clone));
        }
        if state.statistics().is_none() && model.layout.statistics().trainable_values() > 0 {
            state.set_statistics(model.starting_statistics()?);
        }
        Ok(Self {
            world,
            population,
            method,
            model,
            journal,
            worker,
            new_leads: state.leads(),
            state,
            index,
            sent: None,
        })
    }

    /// On the other ranks: carries out orders until the last.
    pub fn serve(&mut self) -> Result<()> {
        loop {
            match self.world.share(|| unreachable!("only rank 0 gives orders"))? {
                Order::Receive => self.receive(&self.state),
                Order::Begin => self.state.values = self.model.starting_values()?,
                Order::Replay { round, scalars } => during(Phase::Aggregation, || self.replay(round, &scalars))?,
                Order::Train { round, hands, leads } => drop(self.train_hands(round, &hands, &leads)?),
                Order::Evaluate(split) => drop(self.score_split(split)?),
                Order::EvaluateClients => drop(self.score_clients()?),
                Order::EvaluatePersonal(index) => drop(self.score_personal(&index)?),
                Order::Finish => return Ok(()),
            }
        }
    }

    /// Moves the model, and gives the places of the uplinks that were discarded, and the round's traffic.
    fn conclude(&mut self, cohort: &Cohort, reports: &[Report], inbox: Inbox) -> Result<(Vec<usize>, Traffic)> {
        let method = self.method;
        // An attacker's own training does not count, and a robust rule leaves out whoever failed.
        let mut honest =
            reports.iter().zip(&cohort.members).filter(|(_, member)| !member.attacks && !self.method.is_robust());
        if let Some((Report { client, .. }, _)) = honest.find(|(report, _)| !report.tally.loss().is_finite()) {
            return Err(method.diverged(format!("the loss of client {client} is no longer finite")));
        }
        let (aggregate, discarded) = self
            .method
            .aggregate(&inbox.uplinks, cohort, &self.population)
            .map_err(|error| method.diverged(format!("{error:#}")))?;
        let traffic = if let Some(journal) = &mut self.journal {
            if !aggregate.iter().all(all_finite) {
                return Err(method.diverged("the clients' scalars are no longer finite"));
            }
            let (round, length) = (cohort.round, self.method.uplink_length(0, cohort.round, &self.population));
            let scalars = aggregate.map_or_else(|| vec![f32::NAN; length], |aggregate| download(&aggregate));
            let traffic = journal.record(&mut self.state, method.selection, cohort, &scalars);
            self.announce(Order::Replay { round, scalars: scalars.clone() })?;
            self.replay(round, &scalars).map(|()| traffic)?
        } else {
            let (device, layout) = (self.state.values.device(), &self.model.layout);
            let private = method.private.as_ref().filter(|_| aggregate.is_some());
            let mean = private.map(|private| private.take(&self.state.views(layout)).to(Device::Cpu) + inbox.private);
            aggregate.inspect(|change| method.server.step(&mut self.state, &change.to(device)));
            for (name, addition) in inbox.additions {
                drop(self.state.update(name, 0.0, |buffer| addition + buffer));
            }
            if let Some(statistics) = self.state.statistics() {
                self.state.set_statistics(inbox.statistics + statistics);
            }
            private.zip(mean).inspect(|(private, mean)| private.put(mean, &self.state.views(layout)));
            method.server.keep_average(&mut self.state, cohort.round);
            self.sent = None;
            self.method.traffic(
                self.state.values.numel(),
                [cohort.members.len(), cohort.attackers().len(), cohort.dropped.len()],
            )
        };
        if !all_finite(&self.state.values) {
            let worst = reports.iter().max_by(|a, b| a.tally.loss().total_cmp(&b.tally.loss()));
            let culprit =
                worst.map(|report| format!(", and client {} had the largest loss", report.client)).unwrap_or_default();
            return Err(method.diverged(format!("the model is no longer finite{culprit}")));
        }
        Ok((discarded, traffic))
    }

    fn replay(&mut self, round: usize, scalars: &[f32]) -> Result<()> {
        self.journal.as_ref().expect("the algorithm replays").apply(&mut self.state, round, scalars);
        if self.world.size() > 1
            && (round == 1 || round.is_multiple_of(ROUNDS_A_CHECK) || round == self.population.rounds)
        {
            let digests = self.world.collect(self.model.layout.digest(&self.state.values))?;
            if let Some(rank) = digests.iter().position(|digest| *digest != digests[0]) {
                bail!(
                    "rank {rank} has drifted to another model than rank 0's; give all hosts the same fedmpi and the same model's files"
                );
            }
        }
        Ok(())
    }

    /// Tells the other ranks what comes next, after sending them the model if theirs is old.
    fn announce(&mut self, order: Order) -> Result<()> {
        let is_scored = self.method.server.averages() && !matches!(order, Order::Train { .. });
        let needed = if is_scored { Sent::Result } else { Sent::Model };
        if self.sent.replace(needed) != Some(needed) && self.world.size() > 1 {
            if self.journal.is_some() && Journal::is_empty(&self.state) {
                self.world.share(|| Ok(Order::Begin))?;
            } else {
                self.world.share(|| Ok(Order::Receive))?;
                self.receive(&if is_scored { self.state.result() } else { self.state.to(self.state.values.device()) });
            }
        }
        self.world.share(|| Ok(order)).map(drop)
    }

    fn receive(&self, state: &State) {
        let shared =
            self.method.sent_buffers(&self.population.descent()).into_iter().map(|(name, _)| &state.buffers[name]);
        for mut tensor in [&state.values].into_iter().chain(shared).chain(state.statistics()).map(Tensor::shallow_clone)
        {
            let is_on_host = tensor.device() == Device::Cpu;
            let mut host = if is_on_host {
                tensor.shallow_clone()
            } else {
                Tensor::empty(tensor.size(), (Kind::Float, Device::Cpu))
            };
            self.world.broadcast(host_values(&mut host));
            tensor.copy_(&host);
        }
    }

    /// Gives rank 0 all reports, and an inbox with all uplinks. Gathered ones are in the order of their clients.
    fn train_hands(&self, round: usize, hands: &[Hand], leads: &Leads) -> Result<(Vec<Report>, Inbox)> {
        let (world, values) = (self.world, &self.state.values);
        let mut clients: Vec<(usize, usize)> = hands
            .iter()
            .zip(1..)
            .flat_map(|(hand, rank)| hand.iter().map(move |(member, _)| (member.client, rank)))
            .collect();
        clients.retain(|&(_, rank)| world.is_root() || rank == world.rank());
        clients.sort_unstable();
        let length = self.method.uplink_length(values.numel(), round, &self.population) as i64;
        let rows = || Tensor::empty([clients.len() as i64, length], (Kind::Float, Device::Cpu));
        let additions = self.method.algorithm.shared().iter().map(|&name| (name, values.zeros_like())).collect();
        let inbox = Inbox {
            uplinks: if self.method.gathers() {
                rows()
            } else {
                values.new_zeros([length], (Kind::Float, values.device()))
            },
            additions,
            statistics: self.state.statistics().map_or_else(|| Tensor::from_slice::<f32>(&[]), Tensor::zeros_like),
            private: Tensor::zeros(
                [self.method.private.as_ref().map_or(0, |private| private.layout.trainable_values())],
                (Kind::Float, Device::Cpu),
            ),
        };

        let examples = hands
            .iter()
            .flatten()
            .map(|(member, _)| self.population.settings.examples_a_round(self.population.size(member.client)));
        let _doing = activity::begin(format!("round {round}, training"), examples.sum());
        let train = |worker: &Worker| {
            let hand = &hands[self.own_place()];
            let work = || during(Phase::Training, || worker.train(round, hand, leads, &self.state, &inbox));
            if !log::log_enabled!(log::Level::Debug) {
                return work();
            }
            let (rank, clients, mut reports) =
                (world.rank(), Vec::from_iter(hand.iter().map(|(member, _)| member.client)), Ok(Vec::new()));
            log::debug!("rank {rank}: round {round}, clients {clients:?}");
            let Calls { operators, reads } = count_calls(&mut || reports = work());
            log::debug!("rank {rank}: {operators} operator calls and {reads} reads of their results");
            reports
        };
        let reports = world.collect(self.worker.as_ref().map(train).transpose()?.unwrap_or_default())?;
        if world.size() > 1 {
            for (&(_, rank), row) in clients.iter().zip(0..).filter(|_| self.method.gathers()) {
                world.hand_over(rank, host_values(&mut inbox.uplinks.get(row)));
            }
            let sums = inbox
                .additions
                .iter()
                .map(|(_, addition)| addition)
                .chain((!self.method.gathers()).then_some(&inbox.uplinks))
                .chain([&inbox.statistics, &inbox.private].into_iter().filter(|sum| sum.numel() > 0));
            sums.for_each(|sum| world.sum_others(host_values(&mut sum.to(Device::Cpu))));
        }
        Ok((reports.into_iter().flatten().collect(), inbox))
    }

    fn score_split(&self, split: Split) -> Result<Vec<Tally>> {
        let _doing =
            activity::begin(format!("scoring the {} data", split.name()), self.population.held_out[split as usize - 1]);
        self.score(|worker| vec![self.own_part(worker.learner.dataset.examples.get(split)).collect()])
    }

    fn score_clients(&self) -> Result<Vec<Tally>> {
        let Population { examples, clients, .. } = self.population;
        let of_client = |own: &Vec<u32>| own.iter().map(|&example| &examples[example as usize]).collect();
        let _doing = activity::begin("scoring each client", clients.validation.iter().map(Vec::len).sum());
        self.score(|_| self.own_part(&clients.validation).filter(|own| !own.is_empty()).map(of_client).collect())
    }

    fn score_personal(&self, index: &Index) -> Result<Vec<Tally>> {
        let Population { examples, clients, .. } = self.population;
        let scored = Vec::from_iter(clients.validation.iter().enumerate().filter(|(_, own)| !own.is_empty()));
        let _doing = activity::begin("scoring each client's own model", clients.validation.iter().map(Vec::len).sum());
        let of_worker = |worker: &Worker| {
            let of_client = |&(client, own): &(usize, &Vec<u32>)| {
                worker.evaluate_personal(
                    client,
                    index.get(&client),
                    own.iter().map(|&example| &examples[example as usize]).collect(),
                    &self.state.result(),
                )
            };
            self.own_part(&scored).map(of_client).collect::<Result<Vec<_>>>()
        };
        Ok(self.world.collect(self.worker.as_ref().map(of_worker).transpose()?.unwrap_or_default())?.concat())
    }

    /// Gives rank 0 a tally for each set of examples that a worker takes.
    fn score(&self, sets: impl FnOnce(&Worker<'a>) -> Vec<Vec<&'a Example>>) -> Result<Vec<Tally>> {
        let tallies = self.worker.as_ref().map(|worker| worker.evaluate(&sets(worker), &self.state.result()));
        Ok(self.world.collect(tallies.transpose()?.unwrap_or_default())?.concat())
    }

    fn own_part<'i, T>(&self, items: &'i [T]) -> impl Iterator<Item = &'i T> {
        items.iter().skip(self.own_place()).step_by(self.workers())
    }

    /// Among the workers.
    fn own_place(&self) -> usize {
        self.world.rank().saturating_sub(1)
    }

    fn workers(&self) -> usize {
        (self.world.size() - 1).max(1)
    }
}

impl Rounds for Federation<'_> {
    fn state(&self) -> &State {
        &self.state
    }

    fn train(&mut self, round: usize) -> Result<Round> {
        let cohort = self.method.enlist(&self.population, round);
        let assign = |&member: &Member| {
            (self.population.cost(member.client), (member, self.index.get(&member.client).cloned().unwrap_or_default()))
        };
        let mut hands = deal(cohort.members.iter().map(assign).collect(), self.workers());
        hands.iter_mut().for_each(|hand| hand.sort_by_key(|(member, _)| member.client));
        let leads = std::mem::take(&mut self.new_leads);
        self.announce(Order::Train { round, hands: hands.clone(), leads: leads.clone() })?;
        let (mut reports, inbox) = self.train_hands(round, &hands, &leads)?;
        reports.sort_by_key(|report| report.client);
        self.new_leads = reports.iter().flat_map(|report| report.leads.clone()).collect();
        self.state.note_leads(&self.new_leads, self.population.examples.len());

        let (discarded, traffic) = during(Phase::Aggregation, || self.conclude(&cohort, &reports, inbox))
            .with_context(|| format!("round {round}"))?;
        let held: Index = reports
            .iter()
            .filter(|report| !report.held.is_empty())
            .map(|report| (report.client, report.held.clone()))
            .collect();
        self.index.extend(held.clone());
        Ok(Round {
            discarded: discarded.into_iter().map(|place| cohort.members[place].client).collect(),
            traffic,
            tallies: reports.into_iter().map(|report| report.tally).collect(),
            cohort,
            held,
            efforts: Vec::new(),
        })
    }

    fn evaluate(&mut self, split: Split) -> Result<Tally> {
        self.announce(Order::Evaluate(split))?;
        Ok(self.score_split(split)?.iter().sum())
    }

    fn evaluate_clients(&mut self) -> Result<Vec<Tally>> {
        self.announce(Order::EvaluateClients)?;
        self.score_clients()
    }

    fn evaluate_personal(&mut self) -> Result<Vec<Tally>> {
        if self.method.algorithm.personal().is_none() && self.method.private.is_none() {
            return Ok(Vec::new());
        }
        self.announce(Order::EvaluatePersonal(self.index.clone()))?;
        self.score_personal(&self.index)
    }

    fn finish(self) -> Result<()> {
        self.world.share(|| Ok(Order::Finish)).map(drop)
    }
}
