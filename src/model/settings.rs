//! The `model` part of an experiment, and finding the model that it names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::adapter::Adapter;
use super::pretrained::Pretrained;
use super::{architectures, hub};
use crate::data::Name;
use crate::settings::{Fraction, choice};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelSettings {
    /// A built-in model, a folder, or a Hugging Face id.
    pub name: String,
    #[serde(default, with = "choice")]
    pub adapter: Option<Adapter>,
    #[serde(default)]
    pub precision: Precision,
    /// Replaces the rate of each of the model's own dropouts.
    pub dropout: Option<Fraction>,
    /// Parameters do not train if their dotted names hold one of these.
    #[serde(default)]
    pub frozen: Vec<Name>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    #[default]
    Fp32,
}

/// Where a model's definition is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    BuiltIn,
    Folder(PathBuf),
}

impl ModelSettings {
    pub fn is_built_in(&self) -> bool {
        architectures::BUILT_IN.iter().any(|(name, _)| *name == self.name)
    }

    /// Finds the model, downloading what the hub's cache lacks, and fills in the settings that depend on it.
    /// A folder must already have an absolute path.
    pub fn resolve(&mut self) -> Result<Source> {
        let source = self.locate()?;
        match (&mut self.adapter, source.pretrained()?) {
            (Some(_), None) => {
                bail!("`model.adapter`: {} starts from random weights, so there is nothing to adapt", self.name)
            }
            (Some(Adapter::Lora(lora)), Some(model)) if lora.targets.is_empty() => {
                lora.targets = model.architecture.usual_lora_targets.iter().map(ToString::to_string).collect();
            }
            _ => {}
        }
        Ok(source)
    }

    fn locate(&self) -> Result<Source> {
        let path = Path::new(&self.name);
        if self.is_built_in() {
            Ok(Source::BuiltIn)
        } else if path.is_absolute() {
            path.read_dir().with_context(|| format!("`model.name`: cannot read the folder {}", self.name))?;
            Ok(Source::Folder(path.to_owned()))
        } else {
            hub::fetch(&self.name).with_context(|| format!("`model.name`: {}", self.name)).map(Source::Folder)
        }
    }
}

impl Source {
    pub fn pretrained(&self) -> Result<Option<Pretrained>> {
        match self {
            Self::BuiltIn => Ok(None),
            Self::Folder(folder) => Pretrained::open(folder).map(Some),
        }
    }
}
