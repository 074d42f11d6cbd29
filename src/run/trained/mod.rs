//! Using a model after its run: scoring it, having it write, and merging its adapter.

mod evaluate;
mod gallery;
mod generate;

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub use self::evaluate::Assessment;
use super::folder::{CONFIG, MODEL, checkpoints_in};
use super::identity::{Contents, model_contents};
use super::{Experiment, Override, durable};
use crate::cluster::Seat;
use crate::compute::{Precision, Seed};
use crate::data::DataSettings;
use crate::data::Format;
use crate::model::{Model, ModelSettings, SHARD_BYTES, Source};

const MERGED: &str = "merged";

pub struct Trained {
    /// Its run's or, for a model without one, that of a language model with no data.
    experiment: Experiment,
    run: Option<PathBuf>,
    /// What the run read, but for what the overrides replace.
    contents: Contents,
    is_format_given: bool,
    settings: ModelSettings,
    source: Source,
}

impl Trained {
    /// `name` is a run's folder, one of the models in such a folder, or any model that an experiment could name.
    pub fn open(name: &str, overrides: &[Override]) -> Result<Self> {
        let path = Path::new(name).canonicalize().ok();
        let is_model_of = |run: &&Path| {
            path.as_ref().is_some_and(|path| {
                [*run, &run.join(MODEL), &run.join(MERGED)].contains(&&**path)
                    || path.parent() == Some(&run.join("models"))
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
        let base = base.filter(|_| !name.ends_with(MERGED));
        let mut settings =
            ModelSettings { name, base, precision, quantisation, is_final: true, ..ModelSettings::default() };
        ensure!(!settings.names_built_in(), "{} has no weights until a run trains it", settings.name);
        let manifest = run.map(|run| checkpoints_in(run).latest()).transpose()?.flatten();
        let mut contents = manifest.map(|manifest| manifest.identity.contents).unwrap_or_default();
        let base_key = if contents.contains_key("model.base") { "model.base" } else { "model.name" };
        let base = contents.get(base_key).cloned().filter(|_| !overrides.iter().any(|set| set.gives("model.base")));
        contents.retain(|key, _| !overrides.iter().any(|set| set.gives(key)));
        let source = settings.resolve()?;
        if let Some(base) = base.filter(|_| settings.base.is_some()) {
            ensure!(
                model_contents(&source)?.get("model.base") == Some(&base),
                "the base model {} has changed since the adapter was trained on it; name the old one with --set model.base=",
                settings.base.unwrap_or_default()
            );
        }
        let is_format_given = overrides.iter().any(|set| set.gives("data.format") || set.gives("data.columns"));
        Ok(Self { source, settings, experiment, contents, is_format_given, run: run.map(Path::to_owned) })
    }

    /// Fails if the run read other files under one of these keys.
    fn confirm(&self, now: &Contents) -> Result<()> {
        match now.iter().find(|(key, digest)| self.contents.get(*key).is_some_and(|then| then != *digest)) {
            Some((key, _)) => bail!(
                "`{key}` has other content than the run read; name the old files, or accept these, with --set {key}="
            ),
            None => Ok(()),
        }
    }

    /// The run's settings for data, without those that describe its own kind of file if this one is of another.
    fn data_for(&self, file: Option<&Path>) -> DataSettings {
        let own = self.experiment.data.clone();
        let is_unlike = |file: &Path| {
            file.extension().is_some()
                && file.extension() != own.train.extension()
                && !own.train.is_dir()
                && own.format != Some(Format::Yolo)
        };
        if file.is_some_and(is_unlike) && !self.is_format_given {
            DataSettings { format: None, columns: None, ..own }
        } else {
            own
        }
    }

    /// Merges the adapter into its base model, by default beside the adapter's run. It gives the folder.
    pub fn export(&self, output: Option<&Path>, precision: Precision) -> Result<PathBuf> {
        let head = self
            .source
            .adapters_head(self.source.start(&self.settings)?.classes)
            .context(self.settings.name.clone())?;
        let output = output.map(Path::to_owned).or(self.run.as_ref().map(|run| run.join(MERGED)));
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
