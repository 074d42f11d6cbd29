//! What makes two experiments the same run.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use super::Experiment;
use crate::data::{self, DataSettings, HeldOut, Partition};
use crate::model::Source;

/// These change no result, beyond rounding and which rounds have scores.
pub const FREE_KEYS: [&str; 11] = [
    "evaluate_every",
    "data.lazy",
    "task.pictures",
    "group_size",
    "algorithm.cuts",
    "algorithm.micro_batches",
    "model.checkpointing",
    "task.generation.batch_size",
    "checkpoint.every",
    "checkpoint.minutes",
    "checkpoint.keep",
];

/// A digest for each key that names files.
pub type Contents = BTreeMap<String, String>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub experiment: Experiment,
    /// The files may move, but not change.
    pub contents: Contents,
}

impl Identity {
    pub fn of(experiment: &Experiment, source: &Source) -> Result<Self> {
        let mut contents = data_contents(&experiment.data)?;
        if let Some(file) = experiment.partition.clone().as_mut().and_then(Partition::file) {
            contents.insert("partition.file".to_owned(), digest(std::slice::from_ref(file), file)?);
        }
        contents.extend(model_contents(source)?);
        Ok(Self { experiment: experiment.clone(), contents })
    }

    /// Fails with the keys that differ, unless this experiment may carry on the `earlier` one.
    pub fn continues(&self, earlier: &Self) -> Result<()> {
        let (now, then) = (self.settings()?, earlier.settings()?);
        let is_extended = self.experiment.rounds > earlier.experiment.rounds;
        let differs = |key: &&String| {
            now.get(*key) != then.get(*key) && !FREE_KEYS.contains(&key.as_str()) && !(*key == "rounds" && is_extended)
        };
        let describe = |key: &String| {
            let show = |settings: &BTreeMap<String, String>, of: &Self| match settings.get(key) {
                Some(_) if of.contents.contains_key(key) => "a file".to_owned(),
                value => value.cloned().unwrap_or_else(|| "not set".to_owned()),
            };
            match self.contents.contains_key(key) && earlier.contents.contains_key(key) {
                true => format!("`{key}` has other content"),
                false => format!("`{key}` was {} and is now {}", show(&then, earlier), show(&now, self)),
            }
        };
        let changes: Vec<String> =
            now.keys().chain(then.keys()).filter(differs).collect::<BTreeSet<_>>().into_iter().map(describe).collect();
        ensure!(
            changes.is_empty(),
            "it holds another experiment: {}; undo that, or choose another --output",
            changes.join(", ")
        );
        if let Some(obstacle) = self.experiment.obstacle_to_extension().filter(|_| is_extended) {
            let rounds = earlier.experiment.rounds;
            anyhow::bail!("its {rounds} `rounds` cannot be raised: {obstacle}; undo that, or choose another --output");
        }
        Ok(())
    }

    /// By dotted key, with digests in place of paths.
    fn settings(&self) -> Result<BTreeMap<String, String>> {
        let mut settings = BTreeMap::from_iter(
            flattened(&self.experiment.tree()?).into_iter().map(|(key, value)| (key, value.to_string())),
        );
        settings.retain(|key, value| key != "data.split" || value.trim_matches('"') != data::NO_SPLIT);
        settings.extend(self.contents.clone());
        Ok(settings)
    }
}

/// By dotted key, in the tree's order. A choice's own key has its kind.
pub fn flattened(tree: &Value) -> Vec<(String, Value)> {
    let of_entry = |(name, value): (&String, &Value)| {
        let under =
            |(key, value): (String, Value)| (if key == "kind" { name.clone() } else { format!("{name}.{key}") }, value);
        if value.is_object() {
            flattened(value).into_iter().map(under).collect()
        } else {
            vec![(name.clone(), value.clone())]
        }
    };
    tree.as_object().into_iter().flatten().flat_map(of_entry).collect()
}

pub fn data_contents(settings: &DataSettings) -> Result<Contents> {
    let train = Some(HeldOut::File(settings.train.clone()));
    let splits = [("data.train", &train), ("data.validation", &settings.validation), ("data.test", &settings.test)];
    let files = splits.into_iter().filter_map(|(key, split)| Some((key, split.as_ref()?.file()?)));
    let of_path = |path: &Path| data::files_of(path, settings).and_then(|(files, within)| digest(&files, &within));
    files.map(|(key, path)| Ok((key.to_owned(), of_path(path)?))).collect()
}

pub fn model_contents(source: &Source) -> Result<Contents> {
    source.files()?.into_iter().map(|(key, folder, files)| Ok((key.to_owned(), digest(&files, folder)?))).collect()
}

/// XXH3-128 over each file's length and bytes, after its name if it lies within `folder`. Manifests store this.
pub fn digest(files: &[PathBuf], folder: &Path) -> Result<String> {
    let mut hasher = Xxh3::new();
    for path in files {
        let mut add = || {
            let mut file = File::open(path)?;
            hasher.update(path.strip_prefix(folder).unwrap_or(Path::new("")).as_os_str().as_encoded_bytes());
            hasher.update(&file.metadata()?.len().to_le_bytes());
            std::io::copy(&mut file, &mut std::io::BufWriter::with_capacity(1 << 16, &mut hasher))
        };
        add().with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(format!("{:032x}", hasher.digest128()))
}
