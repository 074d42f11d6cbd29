//! What clients keep between their rounds: flat buffers, each in a file of the run's checkpoint.
//!
//! The worker that has a client reads and writes its files, so no rank holds more than a group's state, and the page
//! cache keeps what is used often. A file that is in use never changes: each round that a client takes part in gives it new ones.
//! Rank 0 keeps the index that says which are current.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tch::{Device, Tensor};

use crate::compute::Layout;

/// One client's buffers, by name. One that is absent is all zeros.
pub type Held = BTreeMap<String, Version>;
/// By client.
pub type Index = BTreeMap<usize, Held>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    /// The round that wrote it.
    pub round: usize,
    digest: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Store(pub PathBuf);

impl Store {
    /// The files that an index, or a part of one, names, each with the round that wrote it.
    pub fn files<'a>(
        &self,
        index: impl IntoIterator<Item = (&'a usize, &'a Held)>,
    ) -> impl Iterator<Item = (usize, PathBuf)> {
        let of_client =
            |(&client, held): (&usize, &'a Held)| held.iter().map(move |(name, &version)| (client, name, version));
        index
            .into_iter()
            .flat_map(of_client)
            .map(|(client, name, Version { round, .. })| (round, self.path(client, name, round)))
    }

    /// A folder of files that are no longer needed. To overwrite one is several times faster than to write a new one.
    pub fn spares(&self) -> PathBuf {
        self.0.join("spare")
    }

    pub(super) fn read(&self, client: usize, name: &str, version: Version, layout: &Layout) -> Result<Tensor> {
        let path = self.path(client, name, version.round);
        let checked = || {
            let flat = layout.read(&path)?;
            ensure!(layout.digest(&flat) == version.digest, "its values are not those that were saved");
            Ok(flat)
        };
        checked().with_context(|| format!("{} is damaged; restore it from a copy", path.display()))
    }

    pub(super) fn write(
        &self,
        client: usize,
        name: &str,
        round: usize,
        flat: &Tensor,
        layout: &Layout,
    ) -> Result<Version> {
        let (path, flat) = (self.path(client, name, round), flat.to(Device::Cpu));
        ensure!(
            self.0.is_dir(),
            "a worker cannot see {}; clients that keep state need a run folder that all hosts share",
            self.0.display()
        );
        // Renaming is atomic, so no two workers get the same spare.
        drop(
            self.spares()
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .find(|spare| fs::rename(spare.path(), &path).is_ok()),
        );
        layout.write(&flat, &path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Version { round, digest: layout.digest(&flat) })
    }

    fn path(&self, client: usize, name: &str, round: usize) -> PathBuf {
        self.0.join(format!("{client}-{name}-{round}.safetensors"))
    }
}
