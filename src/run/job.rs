//! A job, from the experiment file to the trained model.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use super::earlier::Earlier;
use super::folder::{MODEL, RunFolder, checkpoints_in};
use super::guard::Guard;
use super::identity::Identity;
use super::plan::{Parts, Plan};
use super::report;
use super::{Experiment, Override, Overview, Record, Registries, parties};
use crate::activity;
use crate::cluster::{Seat, World};
use crate::compute::keep_freed_memory;
use crate::data::Split;
use crate::federation::{Diverged, Federation, Index, Room, Rounds, State, Store, Worker};
use crate::task::{Learner, Tally};

/// Hears, on rank 0, how the job goes.
pub trait Observer {
    fn began(&mut self, overview: &Overview);
    fn finished_round(&mut self, record: &Record);
    /// `last` is the run's last round, whichever job ran it.
    fn finished(&mut self, last: &Record, model: &Path);
}

pub struct Job<'a> {
    pub file: &'a Path,
    pub overrides: &'a [Override],
    pub output: PathBuf,
    pub registries: &'a Registries,
}

/// What rank 0 tells the others at the start, unless the run is finished.
#[derive(Serialize, Deserialize)]
enum Task {
    Train(Box<Plan>, Store),
    /// A follower's brief, as JSON: settings need a format that describes itself.
    Follow(String),
}

impl Job<'_> {
    /// Whether the model is to be cut among the ranks. A fault in the experiment is left for the run to report.
    pub fn is_split(&self) -> bool {
        let algorithm = Experiment::load(self.file, self.overrides)
            .and_then(|mut experiment| self.registries.methods.algorithms.build(&mut experiment.algorithm));
        algorithm.is_ok_and(|algorithm| algorithm.split().is_some())
    }

    /// Does all that a job of this many ranks would do before its first round, but writes nothing to the run folder.
    pub fn check(&self, ranks: Option<usize>) -> Result<Overview> {
        let plan = Plan::new(self.file, self.overrides, self.registries)?;
        let parts = plan.parts(self.registries)?;
        if parties::brief(&plan, &parts, &checkpoints_in(&self.output).client_store(), ranks)?.is_none() {
            plan.warn_of_idle_workers(ranks.unwrap_or(1));
        }
        let earlier = Earlier::find(&self.output, &Identity::of(&plan.experiment, &plan.source)?)?;
        Ok(Overview::new(&plan, &parts, earlier.map_or(0, |earlier| earlier.records.len())))
    }

    /// Every rank calls this. After an error, the caller must end the whole job. If training diverges, rank 0 gets that
    /// error as the result, and all ranks can go on.
    pub fn run(
        &self,
        world: &World,
        seat: &Seat,
        guard: &Guard,
        observer: &mut dyn Observer,
    ) -> Result<Option<anyhow::Error>> {
        let (mut identity, mut split, mut values) = (None, None, None);
        let task = world.share(|| {
            let mut plan = Plan::new(self.file, self.overrides, self.registries)?;
            let identity = identity.insert(Identity::of(&plan.experiment, &plan.source)?);
            let finished =
                Earlier::find(&self.output, identity)?.filter(|earlier| earlier.finishes(identity, &self.output));
            if let Some(last) = finished.as_ref().and_then(|earlier| earlier.records.last()) {
                log::info!("the run is finished already; raise `rounds` to extend it");
                observer.finished(last, &self.output.join(MODEL));
                if !self.output.join(report::PAGE).exists() {
                    report::write_page(&self.output);
                }
                return Ok(None);
            }
            let store = checkpoints_in(&std::path::absolute(&self.output)?).client_store();
            Ok(Some(match parties::brief(&plan, &plan.parts(self.registries)?, &store, Some(world.size()))? {
                Some(brief) => Task::Follow(serde_json::to_string(&split.insert((plan, brief)).1)?),
                None => {
                    if world.size() > 1 {
                        values = plan.dataset.move_to_file().context("cannot make room for the data")?;
                    }
                    Task::Train(Box::new(plan), store)
                }
            }))
        })?;
        let Some(mut task) = task else { return Ok(None) };
        if let (Some(file), Task::Train(plan, _)) = (world.spread_file(values)?, &mut task) {
            plan.dataset.find_in(&file).context("cannot map the data")?;
        }
        let seats = world.collect(seat.clone())?;
        let root = identity.map(|identity| Root { output: &self.output, identity, guard, observer, seats });
        activity::restart_clock();
        let divergence = keep_freed_memory(|| match (task, root, split) {
            (Task::Train(plan, store), root, _) => self.federate(&plan, store, world, seat, root),
            (Task::Follow(_), Some(root), Some((plan, brief))) => {
                let parts = plan.parts(self.registries)?;
                let shares = parties::shares(&brief, &plan, &parts, world)?;
                root.drive(&plan, &parts, |state, index| {
                    parties::lead((&brief, &shares), &plan, &parts, world, seat, state, index)
                })
            }
            (Task::Follow(brief), ..) => parties::follow(&serde_json::from_str(&brief)?, world, seat).map(|()| None),
        })?;
        let times = world.collect(activity::spent())?;
        if world.is_root() {
            guard.with(|folder| folder.conclude(&times, divergence.as_ref()))?;
        }
        Ok(divergence)
    }

    fn federate(
        &self,
        plan: &Plan,
        store: Store,
        world: &World,
        seat: &Seat,
        root: Option<Root>,
    ) -> Result<Option<anyhow::Error>> {
        let loading = activity::begin("loading the model", 0);
        let parts = plan.parts(self.registries)?;
        let (works, devices) = (!world.is_root() || world.size() == 1, seat.devices());
        let converted = world.once_a_host(works && devices == [Device::Cpu], || parts.model.converted_weights())?;
        let worker = works.then(|| {
            let learner = Learner::new(&*parts.trainer, &parts.model, &plan.dataset, &devices);
            let (frozen, group_size) =
                (parts.model.frozen_weights(&learner.spread, converted)?, plan.experiment.group_size);
            Worker::new(
                learner,
                frozen,
                plan.population(),
                &parts.method,
                store,
                Room { group_size, gpu_memory: seat.gpu_memory },
            )
        });
        drop(loading);
        let federation = |state: &State, index: &Index| {
            Federation::new(
                world,
                plan.population(),
                &parts.method,
                &parts.model,
                worker.transpose()?,
                state,
                index.clone(),
            )
        };
        let Some(root) = root else {
            let values = Tensor::empty([parts.model.layout.trainable_values()], (Kind::Float, Device::Cpu));
            return federation(&State::new(values), &Index::new())?.serve().map(|()| None);
        };
        plan.warn_of_idle_workers(world.size());
        root.drive(plan, &parts, federation)
    }
}

/// What rank 0 alone has.
struct Root<'a> {
    output: &'a Path,
    identity: Identity,
    guard: &'a Guard,
    seats: Vec<Seat>,
    observer: &'a mut dyn Observer,
}

impl Root<'_> {
    /// Opens the run's folder, and plays the rounds that it lacks with what `resume` makes of its checkpoint.
    fn drive<R: Rounds>(
        self,
        plan: &Plan,
        parts: &Parts,
        resume: impl FnOnce(&State, &Index) -> Result<R>,
    ) -> Result<Option<anyhow::Error>> {
        let Self { output, identity, guard, observer, seats } = self;
        let (opened, mut records) = RunFolder::open(output, &identity, plan, parts, &seats)?;
        let (done, mut rounds) = (opened.round(), resume(opened.state(), opened.index())?);
        guard.set(opened);
        observer.began(&Overview::new(plan, parts, done));
        let mut last = records.pop();
        for round in done + 1..=plan.experiment.rounds.get() {
            let (record, held) = match play(&mut rounds, plan, parts, round) {
                Err(error) if error.is::<Diverged>() => return rounds.finish().map(|()| Some(error)),
                played => played?,
            };
            let _doing = activity::begin("saving", 0);
            guard.with(|folder| folder.add_round(&record, rounds.state(), &held, &parts.model))?;
            observer.finished_round(last.insert(record));
        }
        observer.finished(&last.expect("a run has a round"), &output.join(MODEL));
        rounds.finish().map(|()| None)
    }
}

/// One round with its evaluation. It also gives what the round's clients remember now.
fn play(federation: &mut impl Rounds, plan: &Plan, parts: &Parts, round: usize) -> Result<(Record, Index)> {
    let (began, trained) = (Instant::now(), federation.train(round)?);
    let mut record = Record::new(&trained, &parts.method, &plan.population());
    let scores = |tally: &Tally, name: &str| {
        if !tally.loss().is_finite() {
            return Err(parts.method.diverged(format!("round {round}: the {name} loss is no longer finite")));
        }
        Ok([vec![("loss", tally.loss())], parts.trainer.metrics(tally, &plan.dataset.classes)].concat())
    };
    if plan.experiment.evaluates(round) {
        for split in
            [Split::Validation, Split::Test].into_iter().filter(|&split| !plan.dataset.examples.get(split).is_empty())
        {
            record.add_scores(split, scores(&federation.evaluate(split)?, split.name())?);
        }
        if !plan.clients.validation.is_empty() {
            for (whose, tallies) in
                [("client", federation.evaluate_clients()?), ("personal", federation.evaluate_personal()?)]
            {
                record.add_client_scores(
                    whose,
                    &tallies.iter().map(|tally| scores(tally, "clients'")).collect::<Result<Vec<_>>>()?,
                );
            }
        }
    }
    record.seconds = began.elapsed().as_secs_f64();
    Ok((record, trained.held))
}
