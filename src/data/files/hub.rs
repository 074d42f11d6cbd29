//! The Hugging Face hub, and its cache, which Python's tools share.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};

use crate::activity;

pub const SCHEME: &str = "hf://";

/// From `datasets/OWNER/NAME[@REVISION][/PATH]`, in which the path may be a file, a folder or a pattern, to the cache's path.
pub(super) fn fetch_data(address: &str) -> Result<PathBuf> {
    let malformed = "expected hf://datasets/OWNER/NAME/PATH, with an optional @REVISION after the name";
    let mut parts = address.strip_prefix("datasets/").context(malformed)?.splitn(3, '/');
    let (owner, name) = parts.next().zip(parts.next()).context(malformed)?;
    let (name, revision) =
        name.split_once('@').map_or((name, None), |(name, revision)| (name, Some(revision.replace("%2F", "/"))));
    let path = parts.next().unwrap_or_default().trim_end_matches('/');
    (is_name(owner) && is_name(name) && !path.split('/').any(|part| part == "..")).then_some(()).context(malformed)?;

    let repository = HFClientSync::new()?.dataset(owner, name);
    let patterns = if path.is_empty() { vec!["**".to_owned()] } else { vec![path.to_owned(), format!("{path}/**")] };
    let snapshot = |cached: bool| {
        let request = repository.snapshot_download().maybe_revision(revision.clone()).allow_patterns(patterns.clone());
        let _doing = activity::begin(format!("downloading {owner}/{name}"), 0);
        request.local_files_only(cached).progress(Download::default()).send().map(|folder| folder.join(path))
    };
    // Only the hub knows whether the cache has all the files of a folder or a pattern.
    let fetched = match snapshot(true) {
        Ok(cached) if cached.is_file() || is_offline() => Ok(cached),
        Err(_) if is_offline() => return Err(not_cached()),
        _ => snapshot(false),
    };
    let path =
        fetched.map_err(|error| explain(error, || anyhow!("the hub has no such data set or withholds it; {GATED}")))?;
    (path.exists() || super::fixed_part(&path) != path).then_some(path).context("the data set has no such file")
}

pub const GATED: &str =
    "if it is gated or private, accept its terms on huggingface.co, then set HF_TOKEN or run `hf auth login`";

pub fn is_name(part: &str) -> bool {
    part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

/// The values that `huggingface_hub` takes as true.
pub fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

pub fn not_cached() -> anyhow::Error {
    anyhow!("it is not in the hub's cache, and HF_HUB_OFFLINE is set; fetch it first where there is a network")
}

pub fn explain(error: HFError, unknown: fn() -> anyhow::Error) -> anyhow::Error {
    match error {
        // The hub answers alike for what is missing and what is private or gated.
        HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => unknown(),
        HFError::RevisionNotFound { .. } => unknown().context(error),
        HFError::LocalEntryNotFound { .. } | HFError::Request { .. } => {
            anyhow!(
                "the hub cannot be reached ({error}); fetch it first where there is a network, and set HF_HUB_OFFLINE=1"
            )
        }
        other => other.into(),
    }
}

/// Passes a download's bytes on as the progress of the work under way.
#[derive(Default)]
pub struct Download(Mutex<HashMap<String, [u64; 2]>>);

impl ProgressHandler for Download {
    fn on_progress(&self, event: &ProgressEvent) {
        let mut parts = self.0.lock().expect("no thread failed");
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                parts
                    .extend(files.iter().map(|file| (file.filename.clone(), [file.bytes_completed, file.total_bytes])));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                *parts = [(String::new(), [*bytes_completed, *total_bytes])].into();
            }
            _ => {}
        }
        let [done, total] = [0, 1].map(|which| parts.values().map(|part| part[which] as usize).sum());
        activity::set_progress(done, total);
    }
}
