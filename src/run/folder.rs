//! The run folder.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::experiment::Experiment;
use super::record::Record;

pub struct RunFolder {
    path: PathBuf,
    metrics: File,
}

impl RunFolder {
    pub fn create(path: &Path, experiment: &Experiment) -> Result<Self> {
        let create = || {
            fs::create_dir_all(path)?;
            ensure!(path.read_dir()?.next().is_none(), "it is not empty; choose another with --output");
            let metrics = File::create_new(path.join("metrics.jsonl"))?;
            fs::write(path.join("config.yaml"), experiment.to_yaml()?)?;
            Ok(Self { path: path.to_owned(), metrics })
        };
        create().with_context(|| format!("the run folder {}", path.display()))
    }

    pub fn append(&mut self, record: &Record) -> Result<()> {
        Ok(self.metrics.write_all((serde_json::to_string(record)? + "\n").as_bytes())?)
    }

    pub fn write_model(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let (draft, path) = (self.path.join("model.part"), self.path.join("model"));
        fs::create_dir(&draft)?;
        write(&draft)?;
        fs::rename(draft, &path)?;
        Ok(path)
    }
}
