//! Using a model after its run: scoring it, having it write, and merging its adapter.

mod evaluate;
mod generate;

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use self::evaluate::Assessment;
use super::folder::MODEL;
use super::{Experiment, Override, durable};
use crate::cluster::Seat;
use crate::compute::{Precision, Seed};
use crate::model::{Model, ModelSettings, SHARD_BYTES, Source};

const CONFIG: &str = "config.yaml";

pub struct Trained {
    /// Its run's or, for a model without one, that of a language model with no data.
    experiment: Experiment,
    run: Option<PathBuf>,
    settings: ModelSettings,
    source: Source,
}

impl Trained {
    /// `name` is a run's folder, one of the models in such a folder, or any model that an experiment could name.
    pub fn open(name: &str, overrides: &[Override]) -> Result<Self> {
        let path = Path::new(name).canonicalize().ok();
        let is_model_of = |run: &&Path| {
            path.as_ref().is_some_and(|path| {
                [*run, &run.join(MODEL)].contains(&&**path) || path.parent() == Some(&run.join("models"))
            })
        };
        let run =
            path.iter().flat_map(|path| path.ancestors()).filter(is_model_of).find(|run| run.join(CONFIG).exists());
        let (experiment, name) = match (run, &path) {
            (Some(run), Some(path)) => {
                let model = if run == path { run.join(MODEL) } else { path.clone() };
                ensure!(
                    model.exists(),
                    "the run in {name} has no model yet; finish it, or name a folder under its models/"
                );
                (Experiment::load(&run.join(CONFIG), overrides)?, model.to_string_lossy().into_owned())
            }
            _ => {
                let experiment = Experiment::parse("{task: lm, data: {train: ''}, model: {name: ''}}", overrides)
                    .context("--set")?;
                ensure!(
                    path.is_some()
                        || !name.starts_with(['.', '/']) && name.matches('/').count() < 2 && !name.starts_with("runs/"),
                    "there is no folder {name}"
                );
                (experiment, path.as_ref().map_or(name.to_owned(), |path| path.to_string_lossy().into_owned()))
            }
        };
        let ModelSettings { precision, quantisation, base, .. } = experiment.model.clone();
        let mut settings =
            ModelSettings { name, base, precision, quantisation, is_final: true, ..ModelSettings::default() };
        ensure!(!settings.names_built_in(), "{} has no weights until a run trains it", settings.name);
        Ok(Self { source: settings.resolve()?, settings, experiment, run: run.map(Path::to_owned) })
    }

    /// Merges the adapter into its base model, by default beside the adapter's run. It gives the folder.
    pub fn export(&self, output: Option<&Path>, precision: Precision) -> Result<PathBuf> {
        let head = self
            .source
            .adapters_head(self.source.start(&self.settings)?.classes)
            .context(self.settings.name.clone())?;
        let output = output.map(Path::to_owned).or(self.run.as_ref().map(|run| run.join("merged")));
        let output = path::absolute(output.context("name the folder to write with --output")?)?;
        ensure!(
            !output.exists() || output.read_dir().is_ok_and(|mut entries| entries.next().is_none()),
            "{} exists already; remove it, or choose another --output",
            output.display()
        );
        let model = Model::new(&self.settings, &self.source, head, None, Seed::default())?;
        durable::replace(&output, |draft| model.export_merged(draft, precision, SHARD_BYTES))?;
        Ok(output)
    }
}

/// Half of what the weights leave, as in a run.
fn spare_gpu_memory(model: &Model, seat: &Seat) -> Option<usize> {
    seat.gpu_memory.map(|bytes| bytes.saturating_sub(model.frozen_bytes() / seat.devices().len()) / 2)
}
