//! A job, from the experiment file to the trained model.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::folder::{Earlier, MODEL, RunFolder};
use super::identity::Identity;
use super::plan::{Parts, Plan};
use super::{Override, Overview, Record, Registries};
use crate::cluster::{self, Interruption, Seat, World};
use crate::data::Split;
use crate::federation::{Federation, Worker};
use crate::task::Learner;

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

/// The run folder, shared with the thread that saves it when the job is interrupted. Empty until the folder is open.
#[derive(Clone, Default)]
struct SharedFolder(Arc<Mutex<Option<RunFolder>>>);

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
        let (folder, mut identity) = (SharedFolder::default(), None);
        let plan = world.share(|| {
            let shared = folder.clone();
            cluster::on_interruption(time_limit, move |interruption| shared.interrupt(interruption));
            let plan = Plan::new(self.file, self.overrides, self.registries)?;
            let identity = identity.insert(Identity::of(&plan.experiment, &plan.source)?);
            let finished =
                Earlier::find(&self.output, identity)?.filter(|earlier| earlier.finishes(identity, &self.output));
            let Some(last) = finished.as_ref().and_then(|earlier| earlier.records.last()) else {
                return Ok(Some(plan));
            };
            log::info!("the run is finished already; raise `rounds` to extend it");
            observer.finished(last, &self.output.join(MODEL));
            Ok(None)
        })?;
        let Some(plan) = plan else { return Ok(()) };
        let parts = plan.parts(self.registries)?;
        let worker = (!world.is_root() || world.size() == 1).then(|| {
            let learner = Learner::new(&*parts.trainer, &parts.model, &plan.dataset, seat.device());
            Worker::new(learner, plan.population(), plan.experiment.group_size, seat.gpu_memory)
        });
        let federation = |values: &Tensor| {
            anyhow::Ok(Federation::new(world, plan.population(), &*parts.algorithm, worker.transpose()?, values))
        };
        let Some(identity) = identity else {
            return federation(&Tensor::empty([parts.model.layout.trainable_values()], (Kind::Float, Device::Cpu)))?
                .serve();
        };

        plan.warn_of_idle_workers(world.size());
        let (opened, mut records) = RunFolder::open(&self.output, &identity, &parts.model)?;
        let (done, mut federation) = (opened.round(), federation(opened.values())?);
        *folder.lock() = Some(opened);
        observer.began(&Overview::new(&plan, &parts, done));
        let mut last = records.pop();
        let mut rounds = || {
            for round in done + 1..=plan.experiment.rounds.get() {
                let record = last.insert(play(&mut federation, &plan, &parts, round)?);
                folder.lock().as_mut().expect("the folder is open").add_round(
                    record,
                    federation.values(),
                    &parts.model,
                )?;
                observer.finished_round(record);
            }
            Ok(())
        };
        // The next job need not wait for the lock of one that failed.
        rounds().inspect_err(|_: &anyhow::Error| drop(folder.lock().take()))?;
        observer.finished(&last.expect("a run has a round"), &self.output.join(MODEL));
        federation.finish()?;
        folder.lock().iter_mut().for_each(RunFolder::release);
        Ok(())
    }
}

/// One round with its evaluation.
fn play(federation: &mut Federation, plan: &Plan, parts: &Parts, round: usize) -> Result<Record> {
    let began = Instant::now();
    let mut record = Record::new(round, &federation.train(round)?);
    for split in [Split::Validation, Split::Test] {
        if plan.experiment.evaluates(round) && !plan.dataset.examples.get(split).is_empty() {
            let tally = federation.evaluate(split)?;
            ensure!(
                tally.loss().is_finite(),
                "round {round}: the {} loss is no longer finite; lower `client.lr`",
                split.name()
            );
            record.add_scores(split, tally.loss(), parts.trainer.metrics(&tally, &plan.dataset.classes));
        }
    }
    record.seconds = began.elapsed().as_secs_f64();
    Ok(record)
}

impl SharedFolder {
    fn lock(&self) -> MutexGuard<'_, Option<RunFolder>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Saves the last complete round and ends the job, without waiting for the round that is under way.
    fn interrupt(&self, interruption: Interruption) {
        // The guard is held to the end, so that no further round is recorded.
        let mut guard = self.lock();
        if guard.as_ref().is_some_and(RunFolder::is_finished) {
            return;
        }
        let saved =
            guard.take().filter(RunFolder::has_advanced).map(|mut folder| folder.save().map(|()| folder.round()));
        match saved {
            Some(Ok(round)) => log::info!(
                "stopped by {interruption}; round {round} is saved, and the same command carries on from there"
            ),
            Some(Err(error)) => cluster::fail(&format!("{error:#}")),
            None if interruption.requeues() => cluster::fail(&format!(
                "{interruption} came before this job had completed a round, so another like it would not either; give it more time"
            )),
            None => {}
        }
        cluster::stop(interruption.status())
    }
}
