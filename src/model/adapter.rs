//! Adapters: small trainable additions to a frozen model.

use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};

use crate::settings::Positive;

/// The file by which peft knows an adapter's folder.
pub(super) const CONFIG: &str = "adapter_config.json";

/// The `model.adapter` choice.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Adapter {
    Lora(Lora),
}

/// LoRA (Hu et al., 2021, arXiv:2106.09685): a targeted layer gives `W x + (alpha / rank) B A x`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lora {
    pub rank: NonZeroUsize,
    pub alpha: Positive,
    /// Ends of layer names, as in peft. If there are none, the architecture's query and value projections.
    pub targets: Vec<String>,
}

impl Default for Lora {
    fn default() -> Self {
        Self { rank: NonZeroUsize::new(8).expect("eight is not zero"), alpha: Positive(16.0), targets: Vec::new() }
    }
}

impl Lora {
    pub(super) fn scale(&self) -> f64 {
        self.alpha.0 / self.rank.get() as f64
    }
}

/// Whether `target` is the layer's whole name or its last dotted parts.
pub(super) fn is_named_by(layer: &str, target: &str) -> bool {
    layer.strip_suffix(target).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}
