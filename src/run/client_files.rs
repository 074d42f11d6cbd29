//! Rank 0's care of the files in which workers leave clients' state: which to sync, and which to remove.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::durable;
use crate::federation::{Index, Store};

pub struct ClientFiles {
    store: Store,
    /// As of the last complete round.
    pub index: Index,
}

impl ClientFiles {
    /// Goes back to the files that the checkpoints name, the latest first. No worker may be writing.
    pub fn open(store: Store, checkpoints: &[&Index], is_used: bool) -> Result<Self> {
        if let Some((_, lost)) = store.files(checkpoints[0]).find(|(_, path)| !path.exists()) {
            anyhow::bail!("{} is missing; restore it from a copy", lost.display());
        }
        if is_used {
            fs::create_dir_all(&store.0).with_context(|| format!("cannot write {}", store.0.display()))?;
            let named: HashSet<PathBuf> =
                checkpoints.iter().flat_map(|index| store.files(*index)).map(|(_, path)| path).collect();
            for path in store.0.read_dir()?.map(|entry| entry.map(|entry| entry.path())) {
                path.and_then(|path| if named.contains(&path) { Ok(()) } else { durable::remove(&path) })?;
            }
            fs::create_dir(store.spares())?;
        }
        Ok(Self { index: checkpoints[0].clone(), store })
    }

    /// Takes a round's new files. Those that they replace become spares, unless a checkpoint has them.
    pub fn add_round(&mut self, held: &Index, saved_round: usize) -> Result<()> {
        let mut replaced = Index::new();
        for (&client, now) in held {
            let mut before = self.index.insert(client, now.clone()).unwrap_or_default();
            before.retain(|name, version| now.get(name) != Some(version) && version.round > saved_round);
            replaced.insert(client, before);
        }
        let spare = |path: PathBuf| fs::rename(&path, self.store.spares().join(path.file_name().unwrap_or_default()));
        Ok(self.store.files(&replaced).try_for_each(|(_, path)| spare(path))?)
    }

    /// For a run that is finished.
    pub fn remove_spares(&self) -> Result<()> {
        Ok(durable::remove(&self.store.spares())?)
    }

    /// Makes the files durable that were written since the last checkpoint.
    pub fn sync(&self, saved_round: usize) -> Result<()> {
        let unsaved = self.store.files(&self.index).filter(|(round, _)| *round > saved_round).map(|(_, path)| path);
        for path in unsaved.chain((!self.index.is_empty()).then(|| self.store.0.clone())) {
            ensure!(
                path.exists(),
                "rank 0 cannot see {}; clients that keep state need a run folder that all hosts share",
                path.display()
            );
            durable::sync(&path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}
