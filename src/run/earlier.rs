//! Reading what earlier jobs left in a run folder.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::checkpoint::Manifest;
use super::folder::{METRICS, MODEL, checkpoints_in, name};
use super::identity::Identity;
use super::record::Record;

/// What a folder holds of an experiment.
pub struct Earlier {
    pub manifest: Manifest,
    /// One for each round up to the checkpoint.
    pub records: Vec<Record>,
    /// The bytes of those records.
    pub metrics_length: usize,
}

impl Earlier {
    /// Changes nothing. `None` for a folder that is empty or absent, and an error for one that holds anything else.
    pub fn find(path: &Path, identity: &Identity) -> Result<Option<Self>> {
        let find = || {
            ensure!(path.ancestors().all(|part| !part.is_file()), "a file is in its way");
            let checkpoints = checkpoints_in(path);
            let Some(manifest) = checkpoints.latest()? else {
                // SLURM may already be writing its log there.
                let is_ours = |name: &str| {
                    name == "checkpoint" && checkpoints.are_unused().is_ok_and(|unused| unused)
                        || name.starts_with("slurm-")
                };
                let is_free = !path.exists()
                    || path
                        .read_dir()?
                        .all(|entry| entry.is_ok_and(|entry| is_ours(&entry.file_name().to_string_lossy())));
                ensure!(is_free, "it is not empty, and holds no checkpoint; choose another --output");
                return Ok(None);
            };
            // A run that failed in its first round leaves nothing to protect, and its settings are what must change.
            if manifest.round == 0 && fs::metadata(path.join(METRICS)).map_or(true, |metrics| metrics.len() == 0) {
                return Ok(None);
            }
            identity.continues(&manifest.identity)?;
            let bytes = if manifest.round > 0 { fs::read(path.join(METRICS)).context(METRICS)? } else { Vec::new() };
            let lines: Vec<&[u8]> = bytes.split_inclusive(|&byte| byte == b'\n').take(manifest.round).collect();
            let records: Vec<Record> = lines
                .iter()
                .filter(|line| line.ends_with(b"\n"))
                .map_while(|line| serde_json::from_slice(line).ok())
                .collect();
            let whole = records.iter().zip(1..).take_while(|(record, round)| record.round == *round).count();
            let rounds = manifest.round;
            ensure!(
                whole == rounds,
                "{METRICS} is damaged at line {}, and the checkpoint needs {rounds} lines; restore it from a copy",
                whole + 1
            );
            Ok(Some(Self { manifest, records, metrics_length: lines.iter().map(|line| line.len()).sum() }))
        };
        find().with_context(|| name(path))
    }

    /// Whether nothing is left to do for the experiment.
    pub fn finishes(&self, identity: &Identity, path: &Path) -> bool {
        self.manifest.is_finished()
            && self.manifest.round == identity.experiment.rounds.get()
            && path.join(MODEL).exists()
    }
}
