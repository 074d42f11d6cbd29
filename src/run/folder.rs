//! The run folder, while a job holds it.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use tch::Tensor;

use super::checkpoint::{Checkpoints, Manifest};
use super::client_files::ClientFiles;
use super::durable;
use super::earlier::Earlier;
use super::identity::Identity;
use super::lock::Lock;
use super::plan::{Parts, Plan};
use super::record::Record;
use super::report;
use super::summary::Summary;
use super::tensorboard::Events;
use crate::activity::{self, Times};
use crate::cluster::Seat;
use crate::compute::Layout;
use crate::federation::{Index, Journal, State, split};
use crate::model::Model;

const REPORT_INTERVAL: Duration = Duration::from_secs(120);
pub const CONFIG: &str = "config.yaml";
pub const MODEL: &str = "model";
const BEST_MODEL: &str = "models/best";
pub const METRICS: &str = "metrics.jsonl";

pub struct RunFolder {
    path: PathBuf,
    lock: Lock,
    checkpoints: Checkpoints,
    layout: Layout,
    metrics: File,
    events: Events,
    summary: Summary,
    saved: Manifest,
    saved_at: Instant,
    reported_at: Instant,
    /// The last complete round, and the state after it.
    round: usize,
    state: State,
    /// Whether the next round changes the values of that state in place.
    moves_in_place: bool,
    is_split: bool,
    clients: ClientFiles,
    /// Folders that the last complete round's model should go to.
    due_models: Vec<PathBuf>,
    first_round: usize,
    best_merit: Option<f64>,
}

impl RunFolder {
    /// Takes the folder, and goes back to its checkpoint if it has one. It also gives the rounds up to there.
    pub fn open(
        path: &Path,
        identity: &Identity,
        plan: &Plan,
        Parts { model, method, .. }: &Parts,
        seats: &[Seat],
    ) -> Result<(Self, Vec<Record>)> {
        let checkpoints = checkpoints_in(path);
        let lock = fs::create_dir_all(&checkpoints.0)
            .map_err(Into::into)
            .and_then(|()| Lock::take(&checkpoints.0))
            .with_context(|| name(path))?;
        let fresh = || Earlier {
            manifest: Manifest::before_training(identity.clone()),
            records: Vec::new(),
            metrics_length: 0,
        };
        let Earlier { mut manifest, records, metrics_length } = Earlier::find(path, identity)?.unwrap_or_else(fresh);
        // The parties of a split model keep its values themselves.
        let is_split = method.algorithm.split().is_some();
        let layout = if is_split { Layout::default() } else { model.layout.clone() };
        let first_values = || if is_split { Ok(Tensor::from_slice::<f32>(&[])) } else { model.starting_values() };
        let mut state = checkpoints.state(&manifest, &layout, first_values).with_context(|| name(path))?;
        if let Some((replay, stored)) = method.algorithm.replay().zip(manifest.server_round) {
            log::info!("replaying rounds {} to {} from the checkpoint's log", stored + 1, manifest.round);
            Journal::new(replay, &model.layout, plan.population()).catch_up(&mut state, stored + 1..=manifest.round);
        }
        let earlier_clients = checkpoints.previous().map(|previous| previous.clients).unwrap_or_default();

        manifest.identity = identity.clone();
        if manifest.is_finished() {
            manifest.unwritten_models.push(MODEL.into());
        }
        for round in 1..=manifest.round {
            match identity.experiment.checkpoint.folder_kept_for(round).filter(|kept| !path.join(kept).exists()) {
                Some(kept) if round == manifest.round => manifest.unwritten_models.push(kept),
                Some(_) => log::warn!("`checkpoint.keep` names round {round}, which is past, and whose model is gone"),
                None => {}
            }
        }
        checkpoints.commit(&manifest, None)?;
        let keeps_state = method.keeps_state(&identity.experiment.client.descent());
        let clients =
            ClientFiles::open(checkpoints.client_store(), &[&manifest.clients, &earlier_clients], keeps_state)?;
        durable::replace_text(&path.join("partition.json"), &plan.partition_file)?;
        durable::replace_text(&path.join(CONFIG), &identity.experiment.to_yaml()?)?;
        let metrics = File::options().create(true).append(true).open(path.join(METRICS));
        let metrics = metrics
            .and_then(|file| file.set_len(metrics_length as u64).map(|()| file))
            .with_context(|| cannot_write_metrics(path))?;
        let best_merit =
            records.iter().filter_map(|record| identity.experiment.checkpoint.merit(record)).reduce(f64::max);
        let round = manifest.round;
        let mut folder = Self {
            path: path.to_owned(),
            lock,
            checkpoints,
            layout,
            metrics,
            events: Events::open(path, &records)?,
            summary: Summary::begin(path, plan, seats)?,
            saved: manifest,
            saved_at: Instant::now(),
            reported_at: Instant::now(),
            round,
            state,
            is_split,
            moves_in_place: method.algorithm.replay().is_some(),
            clients,
            due_models: Vec::new(),
            first_round: round + 1,
            best_merit,
        };
        folder.write_models(model)?;
        Ok((folder, records))
    }

    pub fn round(&self) -> usize {
        self.round
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn index(&self) -> &Index {
        &self.clients.index
    }

    /// Whether this job has completed a round.
    pub fn has_advanced(&self) -> bool {
        self.round >= self.first_round
    }

    pub fn is_finished(&self) -> bool {
        self.saved.is_finished()
    }

    /// Ends this job's work on the run, which is finished or has diverged, and lets another job in.
    pub fn conclude(&mut self, times: &[Times], divergence: Option<&anyhow::Error>) -> Result<()> {
        self.store(!self.moves_in_place)?;
        self.summary.diverged = divergence.map(|error| format!("{error:#}"));
        self.summary.write(&self.path, |rank| times[rank])?;
        report::write_page(&self.path);
        self.lock.release();
        Ok(())
    }

    /// Reading all the metrics takes time, so it is not done at every checkpoint.
    fn refresh_report(&mut self) -> Result<()> {
        self.reported_at = Instant::now();
        self.summary.write(&self.path, |rank| if rank == 0 { activity::spent() } else { activity::spent_by(rank) })?;
        report::write_page(&self.path);
        Ok(())
    }

    /// Records a complete round, and saves if that is due.
    pub fn add_round(&mut self, record: &Record, state: &State, held: &Index, model: &Model) -> Result<()> {
        self.lock.confirm()?;
        let line = serde_json::to_string(record)? + "\n";
        self.metrics.write_all(line.as_bytes()).with_context(|| cannot_write_metrics(&self.path))?;
        self.events.add(record)?;
        (self.round, self.state) = (record.round, state.to(state.values.device()));
        self.clients.add_round(held, self.saved.round)?;

        let experiment = &self.saved.identity.experiment;
        let merit =
            experiment.checkpoint.merit(record).filter(|&merit| self.best_merit.is_none_or(|best| merit > best));
        self.best_merit = merit.or(self.best_merit);
        let last = (self.round == experiment.rounds.get()).then(|| MODEL.into());
        self.due_models = [experiment.checkpoint.folder_kept_for(self.round), merit.map(|_| BEST_MODEL.into()), last]
            .into_iter()
            .flatten()
            .collect();
        if !self.due_models.is_empty() || experiment.checkpoint.is_due(self.round, self.saved_at.elapsed()) {
            // The checkpoint comes first, so that a job that dies among the models leaves the next one to write them.
            self.store(true)?;
            self.write_models(model)?;
        }
        if self.reported_at.elapsed() >= REPORT_INTERVAL { self.refresh_report() } else { Ok(()) }
    }

    /// Saves the last complete round, unless it is saved already, while the next may be under way.
    pub fn save(&mut self) -> Result<()> {
        // A finished or diverged run has been let go of.
        if self.lock.is_released() {
            return Ok(());
        }
        self.store(!self.moves_in_place).and_then(|()| self.refresh_report())
    }

    fn store(&mut self, with_values: bool) -> Result<()> {
        if self.round == self.saved.round {
            return Ok(());
        }
        let save = || {
            self.lock.confirm()?;
            self.metrics.sync_data().with_context(|| cannot_write_metrics(&self.path))?;
            self.clients.sync(self.saved.round)?;
            let mut manifest = self.checkpoints.store(
                &self.saved,
                self.round,
                &self.state,
                &self.clients.index,
                with_values.then_some(&self.layout),
            )?;
            manifest.unwritten_models.clone_from(&self.due_models);
            self.lock.confirm()?;
            self.checkpoints.commit(&manifest, Some(&self.saved)).map(|()| manifest)
        };
        let (round, saved) = (self.round, self.saved.round);
        self.saved = save().with_context(|| {
            format!("round {round} could not be saved, and the same command starts again at round {}", saved + 1)
        })?;
        self.saved_at = Instant::now();
        Ok(())
    }

    fn write_models(&mut self, model: &Model) -> Result<()> {
        let (folders, result) = (std::mem::take(&mut self.saved.unwritten_models), self.state.result());
        for folder in &folders {
            let write = |draft: &Path| match self.is_split {
                true => model.export(
                    &split::assemble(model, &self.checkpoints.client_store(), &self.clients.index)?,
                    None,
                    draft,
                ),
                false => model.export(&result.values, result.statistics(), draft),
            };
            durable::replace(&self.path.join(folder), write)
                .context("the round is saved, and the same command writes its model")?;
        }
        if self.saved.is_finished() {
            self.clients.remove_spares()?;
        }
        if folders.is_empty() { Ok(()) } else { self.checkpoints.commit(&self.saved, None) }
    }
}

pub fn checkpoints_in(path: &Path) -> Checkpoints {
    Checkpoints(path.join("checkpoint"))
}

pub fn name(path: &Path) -> String {
    format!("the run folder {}", path.display())
}

fn cannot_write_metrics(path: &Path) -> String {
    format!("cannot write {}", path.join(METRICS).display())
}
