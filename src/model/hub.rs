//! Fetching a model into the Hugging Face cache, which Python's tools share.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::repository::RepoTypeModel;
use hf_hub::{HFClientSync, HFError, HFRepositorySync};

use super::adapter::peft;
use super::architectures::BUILT_IN;
use super::architectures::resnet::{PREPROCESSOR, Published};
use super::pretrained::read_json;
use super::pretrained::{CONFIG, Pretrained};
use super::{stored, tokenizer};
use crate::activity;
use crate::data::hub::{Download, GATED, explain, is_name, is_offline, not_cached};

/// The folder of the model's files. What is cached is used as it is, so that runs repeat and need no network.
pub fn fetch(id: &str, with_weights: bool) -> Result<PathBuf> {
    let (owner, name) = hf_hub::split_id(id);
    ensure!(
        is_name(owner) && is_name(name) && !name.is_empty(),
        "there is no such folder, and it is no Hugging Face id"
    );
    let mut repository = Repository { client: HFClientSync::new()?.model(owner, name), revision: None };

    let config = match repository.file(CONFIG)? {
        None => repository.file(peft::CONFIG)?,
        found => found,
    };
    let config = config.ok_or_else(if is_offline() { not_cached } else { unknown_model })?;
    let folder = config.parent().context("the hub's cache has no folder for the model")?.to_owned();
    let is_adapter = || folder.join(peft::CONFIG).exists();
    repository.revision = folder.file_name().map(|commit| commit.to_string_lossy().into_owned());
    // A model that we cannot run is refused before its weights are downloaded.
    if !is_adapter() && Published::is_described_by(&read_json(&config)?) {
        repository.file(PREPROCESSOR)?;
        Published::open(&folder)?;
    } else {
        if with_weights && !is_adapter() {
            Pretrained::open(&folder)?;
        }
        for file in tokenizer::FILES {
            repository.file(file)?;
        }
        if !folder.join(tokenizer::DEFINITION).exists() {
            repository.file(tokenizer::WORD_PIECES)?;
        }
    }
    if !with_weights
        || !is_adapter() && !folder.join(stored::INDEX).exists() && repository.file(stored::SINGLE)?.is_some()
    {
        return Ok(folder);
    }
    let files = match !is_adapter() && repository.file(stored::INDEX)?.is_some() {
        true => stored::file_names(&folder)?,
        false => [peft::CONFIG, peft::WEIGHTS].map(String::from).into(),
    };
    files.iter().try_for_each(|file| repository.file(file).map(drop))?;
    Ok(folder)
}

struct Repository {
    client: HFRepositorySync<RepoTypeModel>,
    /// Set once the first file is known, so that all come from one commit.
    revision: Option<String>,
}

impl Repository {
    /// `None` if the model has no such file, or if it is not cached and the hub may not be asked.
    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let get = |cached: bool| {
            let request = self.client.download_file().filename(name).maybe_revision(self.revision.clone());
            let _doing = activity::begin(format!("downloading {name} of {}", self.client.repo_path()), 0);
            request.local_files_only(cached).progress(Download::default()).send()
        };
        let found = match get(true) {
            Err(HFError::LocalEntryNotFound { .. }) if !is_offline() => {
                if name.ends_with(".safetensors") {
                    log::info!("downloading {name} of {}", self.client.repo_path());
                }
                get(false)
            }
            Err(HFError::LocalEntryNotFound { .. }) => return Ok(None),
            cached => cached,
        };
        match found {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(error) => Err(explain(error, unknown_model)),
        }
    }
}

fn unknown_model() -> anyhow::Error {
    let built_in = BUILT_IN.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    anyhow!(
        "it is not a folder or a built-in model ({built_in}, pangu_tiny, ...), and the hub has no such model or withholds it; {GATED}"
    )
}
