//! The `checkpoint/` folder: a manifest that names all that outlives a round, and the files that it names.
//!
//! A save writes new files, and then replaces the manifest, so a crash leaves the old checkpoint or the new one.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tch::Tensor;

use super::identity::{Identity, digest};
use super::{durable, lock};
use crate::compute::Layout;

/// Raise this, and migrate in [`Manifest::read`], when a released manifest would no longer be read as it was meant.
const FORMAT: u64 = 1;
const MANIFEST: &str = "manifest.json";
/// The checkpoint before the latest, kept while a run is unfinished in case the latest is damaged.
const PREVIOUS: &str = "previous.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    format: u64,
    /// The rounds that are complete, and so the lines of `metrics.jsonl` that count.
    pub round: usize,
    /// The model's trainable values. Before the first round there are none to store.
    values: Option<Stored>,
    /// Folders that should hold this round's model, and may not yet.
    pub unwritten_models: Vec<PathBuf>,
    #[serde(flatten)]
    pub identity: Identity,
}

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    file: String,
    digest: String,
}

impl Manifest {
    pub fn before_training(identity: Identity) -> Self {
        Self { format: FORMAT, round: 0, values: None, unwritten_models: Vec::new(), identity }
    }

    pub fn is_finished(&self) -> bool {
        self.round == self.identity.experiment.rounds.get() && self.unwritten_models.is_empty()
    }

    fn read(path: &Path) -> Result<Option<Self>> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let tree: Value = serde_json::from_slice(&bytes)?;
        if let Some(format) = tree["format"].as_u64().filter(|&format| format > FORMAT) {
            bail!(LaterFormat(format));
        }
        let manifest: Self = serde_json::from_value(tree)?;
        let expected = (manifest.round > 0).then(|| values_file(manifest.round));
        let is_within_run = |model: &PathBuf| {
            (model.starts_with("model") || model.starts_with("models")) && !model.to_string_lossy().contains("..")
        };
        ensure!(
            manifest.values.as_ref().map(|stored| &stored.file) == expected.as_ref(),
            "its round and its files disagree"
        );
        ensure!(manifest.unwritten_models.iter().all(is_within_run), "it names a model outside the run's folder");
        Ok(Some(manifest))
    }
}

#[derive(Debug)]
struct LaterFormat(u64);

impl std::fmt::Display for LaterFormat {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            formatter,
            "its checkpoint has format {}, and this fedmpi reads up to {FORMAT}; use a later fedmpi",
            self.0
        )
    }
}

fn values_file(round: usize) -> String {
    format!("values-{round}.safetensors")
}

pub struct Checkpoints(pub PathBuf);

impl Checkpoints {
    /// `None` if no run has begun here.
    pub fn latest(&self) -> Result<Option<Manifest>> {
        match Manifest::read(&self.0.join(MANIFEST)) {
            Ok(None) if self.0.join(PREVIOUS).exists() => Err(self.damaged(MANIFEST, anyhow::anyhow!("it is missing"))),
            Err(error) if !error.is::<LaterFormat>() && !error.is::<std::io::Error>() => {
                Err(self.damaged(MANIFEST, error))
            }
            result => result,
        }
    }

    /// The flat buffer that the manifest names, if any.
    pub fn values(&self, manifest: &Manifest, layout: &Layout) -> Result<Option<Tensor>> {
        let read = |stored: &Stored| {
            let path = self.0.join(&stored.file);
            let checked = || {
                ensure!(
                    digest(std::slice::from_ref(&path), &path)? == stored.digest,
                    "its bytes are not those that were saved"
                );
                layout.read(&path)
            };
            checked().map_err(|error| self.damaged(&stored.file, error))
        };
        manifest.values.as_ref().map(read).transpose()
    }

    /// Stores the values after `round`, and gives the manifest that follows `latest`, which is not yet committed.
    pub fn store(&self, latest: &Manifest, round: usize, values: &Tensor, layout: &Layout) -> Result<Manifest> {
        let file = values_file(round);
        let path = self.0.join(&file);
        durable::replace(&path, |draft| layout.write(values, "", draft))?;
        let values = Some(Stored { file, digest: digest(std::slice::from_ref(&path), &path)? });
        if latest.round > 0 {
            self.write(PREVIOUS, latest)?;
        }
        Ok(Manifest { round, values, ..latest.clone() })
    }

    /// Makes `manifest` the latest, and removes what no checkpoint needs any more.
    pub fn commit(&self, manifest: &Manifest) -> Result<()> {
        self.write(MANIFEST, manifest)?;
        if manifest.is_finished() {
            durable::remove(&self.0.join(PREVIOUS))?;
        }
        let previous = Manifest::read(&self.0.join(PREVIOUS)).ok().flatten();
        let needed: Vec<&str> = [Some(manifest), previous.as_ref()]
            .into_iter()
            .flatten()
            .flat_map(|kept| &kept.values)
            .map(|stored| &*stored.file)
            .collect();
        for entry in self.0.read_dir()? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            // The safetensors crate writes through files named `.tmp...`, which a crash leaves behind.
            if (name.starts_with("values-") || name.starts_with(".tmp")) && !needed.contains(&&*name) {
                durable::remove(&self.0.join(name))?;
            }
        }
        Ok(())
    }

    /// Whether there is nothing here but what a job leaves before its first manifest.
    pub fn are_unused(&self) -> Result<bool> {
        let is_leftover = |name: &str| name.starts_with(lock::PREFIX) || name.ends_with(".draft");
        Ok(self.0.read_dir()?.all(|entry| entry.is_ok_and(|entry| is_leftover(&entry.file_name().to_string_lossy()))))
    }

    fn write(&self, name: &str, manifest: &Manifest) -> Result<()> {
        durable::replace_text(&self.0.join(name), &(serde_json::to_string_pretty(manifest)? + "\n"))
    }

    fn damaged(&self, file: &str, error: anyhow::Error) -> anyhow::Error {
        let remedy = match Manifest::read(&self.0.join(PREVIOUS)) {
            Ok(Some(Manifest { round, .. })) => {
                format!("to go back to round {round}, rename checkpoint/{PREVIOUS} to {MANIFEST}")
            }
            _ => "restore it from a copy, or choose another --output".to_owned(),
        };
        anyhow::anyhow!("checkpoint/{file} is damaged ({error:#}), and nothing was changed; {remedy}")
    }
}
