//! The `model` part of an experiment.

use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::adapter::Adapter;
use super::architectures;
use crate::compute::{Precision, Quantisation};
use crate::data::Name;
use crate::settings::Positive;
use crate::settings::{Fraction, choice};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelSettings {
    /// A built-in model, a TorchScript file, a folder, or a Hugging Face id. The last two may be an adapter's.
    pub name: String,
    /// The model under the adapter that `name` names.
    pub base: Option<String>,
    /// For a model of text that has no tokenizer: the folder or Hugging Face id of a model whose tokenizer it takes.
    pub tokenizer: Option<String>,
    /// Without one, every weight trains.
    #[serde(default, with = "choice")]
    #[schemars(with = "Option<choice::Kinds<Adapter>>")]
    pub adapter: Option<Adapter>,
    /// The type that layers compute in.
    #[serde(default)]
    pub precision: Precision,
    /// Of the frozen weights of the blocks' linear layers.
    #[serde(alias = "quantization")]
    pub quantisation: Option<Quantisation>,
    /// Keep only each block's input for the backward pass, and compute the rest again.
    #[serde(default)]
    pub checkpointing: bool,
    /// Replaces the rate of each of the model's own dropouts.
    pub dropout: Option<Fraction>,
    /// Of a ResNet or a detector. Without a value, batch norm.
    #[serde(default, with = "choice")]
    #[schemars(with = "Option<choice::Kinds<Normalisation>>")]
    pub norm: Option<Normalisation>,
    /// Multiplies a detector's channels. Without a value, 0.5.
    pub width: Option<Positive>,
    /// Multiplies its bottlenecks. Without a value, 0.33.
    pub depth: Option<Positive>,
    /// Parameters do not train if their dotted names hold one of these.
    #[serde(default)]
    pub frozen: Vec<Name>,
    /// Whether the model is only to be used, so that nothing of it trains.
    #[serde(skip)]
    pub is_final: bool,
}

/// The `model.norm` choice.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Normalisation {
    /// Over each channel of a client's batch, with running statistics for evaluation.
    Batch {},
    /// Over groups of each image's channels.
    Group {
        /// How many there are.
        #[serde(default = "usual_groups")]
        groups: NonZeroU16,
    },
}

fn usual_groups() -> NonZeroU16 {
    NonZeroU16::new(2).expect("two is not zero")
}

/// The settings that change what a model of images is made of. A trained one's `config.json` has them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Form {
    #[serde(default, with = "choice", skip_serializing_if = "Option::is_none")]
    pub norm: Option<Normalisation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub width: Option<Positive>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub depth: Option<Positive>,
}

impl ModelSettings {
    pub(super) fn form(&self) -> Form {
        Form { norm: self.norm, width: self.width, depth: self.depth }
    }

    pub fn names_script(&self) -> bool {
        [".pt", ".pth"].iter().any(|end| self.name.ends_with(end)) && !std::path::Path::new(&self.name).is_dir()
    }

    pub fn names_built_in(&self) -> bool {
        architectures::built_in(&self.name).is_some() || architectures::pangu::config_of(&self.name).is_some()
    }
}
