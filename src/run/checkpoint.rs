//! The `checkpoint/` folder: a manifest that names all that outlives a round, and the files that it names.
//!
//! A save writes new files, and then replaces the manifest, so a crash leaves the old checkpoint or the new one.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tch::Tensor;

use super::identity::{Identity, digest};
use super::{durable, lock};
use crate::compute::{Layout, read_tensor, write_tensors};
use crate::federation::{Index, State, Store};

/// Raise this, and migrate in [`Manifest::read`], when a released manifest would no longer be read as it was meant.
const FORMAT: u64 = 2;
const VALUES: &str = "values";
const MANIFEST: &str = "manifest.json";
/// The checkpoint before the latest, kept while a run is unfinished in case the latest is damaged.
const PREVIOUS: &str = "previous.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    format: u64,
    /// The rounds that are complete, and so the lines of `metrics.jsonl` that count.
    pub round: usize,
    /// The model's trainable values and the server's buffers, by name. Before the first round there are none to store.
    server: BTreeMap<String, Stored>,
    /// The round that those are of, if it is an earlier one. The notes then have the log to replay.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server_round: Option<usize>,
    #[serde(default)]
    notes: BTreeMap<String, Stored>,
    /// Folders that should hold this round's model, and may not yet.
    pub unwritten_models: Vec<PathBuf>,
    #[serde(flatten)]
    pub identity: Identity,
    pub clients: Index,
}

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    file: String,
    digest: String,
}

impl Manifest {
    pub fn before_training(identity: Identity) -> Self {
        Self {
            format: FORMAT,
            round: 0,
            server: BTreeMap::new(),
            server_round: None,
            notes: BTreeMap::new(),
            unwritten_models: Vec::new(),
            identity,
            clients: Index::new(),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.round == self.identity.experiment.rounds.get() && self.unwritten_models.is_empty()
    }

    fn read(path: &Path) -> Result<Option<Self>> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let mut tree: Value = serde_json::from_slice(&bytes)?;
        match tree["format"].as_u64() {
            Some(1) if tree["experiment"].is_object() => from_format_1(&mut tree),
            Some(format) if format > FORMAT => bail!(LaterFormat(format)),
            _ => {}
        }
        let manifest: Self = serde_json::from_value(tree)?;
        let is_word = |name: &String| name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
        let are_as_saved = |files: &BTreeMap<String, Stored>, round: usize| {
            files.iter().all(|(name, stored)| is_word(name) && stored.file == server_file(name, round))
        };
        let server_round = manifest.server_round.unwrap_or(manifest.round);
        let is_within_run = |model: &PathBuf| {
            (model.starts_with("model") || model.starts_with("models")) && !model.to_string_lossy().contains("..")
        };
        ensure!(
            manifest.server.contains_key(VALUES) == (server_round > 0)
                && are_as_saved(&manifest.server, server_round)
                && are_as_saved(&manifest.notes, manifest.round)
                && manifest.clients.values().flat_map(BTreeMap::keys).all(is_word),
            "its round and its files disagree"
        );
        ensure!(manifest.unwritten_models.iter().all(is_within_run), "it names a model outside the run's folder");
        Ok(Some(manifest))
    }
}

/// Format 1 had FedAvg alone, which keeps nothing but the values.
fn from_format_1(tree: &mut Value) {
    let values = tree.as_object_mut().and_then(|tree| tree.shift_remove(VALUES)).filter(|values| !values.is_null());
    tree["server"] = values.map(|values| (VALUES, values)).into_iter().collect();
    (tree["format"], tree["clients"]) = (FORMAT.into(), json!({}));
    tree["experiment"]["selection"] = "uniform".into();
    tree["experiment"]["server"] = json!({"optimizer": "sgd", "lr": 1.0, "momentum": 0.0, "weighting": "examples"});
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

fn server_file(name: &str, round: usize) -> String {
    format!("{name}-{round}.safetensors")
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

    /// The checkpoint before the latest, if there is a sound one.
    pub fn previous(&self) -> Option<Manifest> {
        Manifest::read(&self.0.join(PREVIOUS)).ok().flatten()
    }

    pub fn client_store(&self) -> Store {
        Store(self.0.join("clients"))
    }

    /// The server's state that the manifest names.
    pub fn state(
        &self,
        manifest: &Manifest,
        layout: &Layout,
        first_values: impl FnOnce() -> Result<Tensor>,
    ) -> Result<State> {
        let read = |(name, stored): (&String, &Stored)| {
            let path = self.0.join(&stored.file);
            let checked = || {
                ensure!(
                    digest(std::slice::from_ref(&path), &path)? == stored.digest,
                    "its bytes are not those that were saved"
                );
                if manifest.notes.contains_key(name) { read_tensor(&path, name) } else { layout.read(&path) }
            };
            checked().map(|tensor| (name.clone(), tensor)).map_err(|error| self.damaged(&stored.file, error))
        };
        let mut buffers: BTreeMap<String, Tensor> = manifest.server.iter().map(read).collect::<Result<_>>()?;
        let notes = manifest.notes.iter().map(read).collect::<Result<_>>()?;
        Ok(State { values: buffers.remove(VALUES).map_or_else(first_values, Ok)?, buffers, notes })
    }

    /// Stores the state after `round`, and gives the manifest that follows `latest`, which is not yet committed.
    /// Without a `layout`, the values and buffers are not read, and stay those of `latest`.
    pub fn store(
        &self,
        latest: &Manifest,
        round: usize,
        state: &State,
        clients: &Index,
        layout: Option<&Layout>,
    ) -> Result<Manifest> {
        let store = |name: &str, write: &dyn Fn(&Path) -> Result<()>| {
            let file = server_file(name, round);
            let path = self.0.join(&file);
            durable::replace(&path, write)?;
            Ok((name.to_owned(), Stored { file, digest: digest(std::slice::from_ref(&path), &path)? }))
        };
        let flats = state.buffers.iter().map(|(name, flat)| (&**name, flat)).chain([(VALUES, &state.values)]);
        let (server, server_round) = match layout {
            Some(layout) => (
                flats.map(|(name, flat)| store(name, &|draft| layout.write(flat, draft))).collect::<Result<_>>()?,
                None,
            ),
            None => (latest.server.clone(), latest.server_round.or(Some(latest.round))),
        };
        let notes = state
            .notes
            .iter()
            .map(|(name, note)| store(name, &|draft| write_tensors(vec![(name.clone(), note.shallow_clone())], draft)));
        Ok(Manifest {
            round,
            server,
            server_round,
            notes: notes.collect::<Result<_>>()?,
            clients: clients.clone(),
            ..latest.clone()
        })
    }

    /// Makes `manifest` the latest, and removes what no checkpoint needs any more. `replaced` is the one that it follows,
    /// if that is of an earlier round.
    pub fn commit(&self, manifest: &Manifest, replaced: Option<&Manifest>) -> Result<()> {
        let oldest = self.previous();
        replaced
            .iter()
            .filter(|replaced| replaced.round > 0)
            .try_for_each(|replaced| self.write(PREVIOUS, replaced))?;
        self.write(MANIFEST, manifest)?;
        if manifest.is_finished() {
            durable::remove(&self.0.join(PREVIOUS))?;
        }
        let needed: HashSet<PathBuf> =
            [manifest].into_iter().chain(&self.previous()).flat_map(|kept| self.files(kept)).collect();
        let mut found: Vec<PathBuf> = oldest.iter().chain(replaced).flat_map(|gone| self.files(gone)).collect();
        for entry in self.0.read_dir()? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            found.extend(name.contains(".safetensors").then(|| self.0.join(name)));
        }
        Ok(found.iter().filter(|path| !needed.contains(*path)).try_for_each(|path| durable::remove(path))?)
    }

    fn files(&self, manifest: &Manifest) -> Vec<PathBuf> {
        let server = manifest.server.values().chain(manifest.notes.values()).map(|stored| self.0.join(&stored.file));
        server.chain(self.client_store().files(&manifest.clients).map(|(_, path)| path)).collect()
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
        let remedy = match self.previous() {
            Some(Manifest { round, .. }) => {
                format!("to go back to round {round}, rename checkpoint/{PREVIOUS} to {MANIFEST}")
            }
            _ => "restore it from a copy, or choose another --output".to_owned(),
        };
        anyhow::anyhow!("checkpoint/{file} is damaged ({error:#}), and nothing was changed; {remedy}")
    }
}
