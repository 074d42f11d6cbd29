//! A job, from the experiment file to the trained model.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::earlier::Earlier;
use super::folder::{MODEL, RunFolder, checkpoints_in};
use super::guard::GuardedFolder;
use super::identity::Identity;
use super::plan::{Parts, Plan};
use super::{Override, Overview, Record, Registries};
use crate::cluster::{Seat, World};
use crate::data::Split;
use crate::federation::{Federation, Index, Room, State, Worker};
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

impl Job<'_> {
    /// Does all that a job of this many ranks would do before its first round, but writes nothing to the run folder.
    pub fn check(&self, ranks: Option<usize>) -> Result<Overview> {
        let plan = Plan::new(self.file, self.overrides, self.registries)?;
        plan.warn_of_idle_workers(ranks.unwrap_or(1));
        let earlier = Earlier::find(&self.output, &Identity::of(&plan.experiment, &plan.source)?)?;
        Ok(Overview::new(&plan, &plan.parts(self.registries)?, earlier.map_or(0, |earlier| earlier.records.len())))
    }

    /// Every rank calls this. After an error, the caller must end the whole job.
    pub fn run(
        &self,
        world: &World,
        seat: &Seat,
        time_limit: Option<Duration>,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let (folder, mut identity) = (GuardedFolder::default(), None);
        let plan = world.share(|| {
            folder.guard(time_limit);
            let plan = Plan::new(self.file, self.overrides, self.registries)?;
            let identity = identity.insert(Identity::of(&plan.experiment, &plan.source)?);
            let finished =
                Earlier::find(&self.output, identity)?.filter(|earlier| earlier.finishes(identity, &self.output));
            let Some(last) = finished.as_ref().and_then(|earlier| earlier.records.last()) else {
                return Ok(Some((plan, checkpoints_in(&std::path::absolute(&self.output)?).client_store())));
            };
            log::info!("the run is finished already; raise `rounds` to extend it");
            observer.finished(last, &self.output.join(MODEL));
            Ok(None)
        })?;
        let Some((plan, store)) = plan else { return Ok(()) };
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
        let federation = |state: &State, index: Index| {
            anyhow::Ok(Federation::new(
                world,
                plan.population(),
                &parts.method,
                &parts.model,
                worker.transpose()?,
                state,
                index,
            ))
        };
        let Some(identity) = identity else {
            let values = Tensor::empty([parts.model.layout.trainable_values()], (Kind::Float, Device::Cpu));
            return federation(&State::new(values), Index::new())?.serve();
        };

        plan.warn_of_idle_workers(world.size());
        let (opened, mut records) = RunFolder::open(&self.output, &identity, &plan, &parts)?;
        let (done, mut federation) = (opened.round(), federation(opened.state(), opened.index().clone())?);
        folder.set(opened);
        observer.began(&Overview::new(&plan, &parts, done));
        let mut last = records.pop();
        for round in done + 1..=plan.experiment.rounds.get() {
            let (record, held) = play(&mut federation, &plan, &parts, round)?;
            folder.with(|folder| folder.add_round(&record, federation.state(), &held, &parts.model))?;
            observer.finished_round(last.insert(record));
        }
        observer.finished(&last.expect("a run has a round"), &self.output.join(MODEL));
        federation.finish()?;
        folder.with(RunFolder::release);
        Ok(())
    }
}

/// One round with its evaluation. It also gives what the round's clients remember now.
fn play(federation: &mut Federation, plan: &Plan, parts: &Parts, round: usize) -> Result<(Record, Index)> {
    let (began, trained) = (Instant::now(), federation.train(round)?);
    let mut record = Record::new(&trained, &parts.method, &plan.population());
    let scores = |tally: &Tally, name: &str| {
        ensure!(
            tally.loss().is_finite(),
            "round {round}: the {name} loss is no longer finite; {}",
            parts.method.remedy()
        );
        Ok([vec![("loss", tally.loss())], parts.trainer.metrics(tally, &plan.dataset.classes)].concat())
    };
    if plan.experiment.evaluates(round) {
        for split in
            [Split::Validation, Split::Test].into_iter().filter(|&split| !plan.dataset.examples.get(split).is_empty())
        {
            record.add_scores(split, scores(&federation.evaluate(split)?, split.name())?);
        }
        if !plan.clients.validation.is_empty() {
            let clients = federation
                .evaluate_clients()?
                .iter()
                .map(|tally| scores(tally, "clients'"))
                .collect::<Result<Vec<_>>>()?;
            record.add_client_scores(&clients);
        }
    }
    record.seconds = began.elapsed().as_secs_f64();
    Ok((record, trained.held))
}
