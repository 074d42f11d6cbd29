//! Adapters: small trainable additions to a frozen model.

mod attach;
pub(super) mod peft;

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

pub(super) use self::attach::{Adapted, PREFIX, PROMPT};
use super::architectures::Architecture;
use crate::settings::{Fraction, Positive};

/// As a target: every linear layer but the head's.
const ALL_LINEAR: &str = "all-linear";

/// The `model.adapter` choice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Adapter {
    Lora(Lora),
    Ia3(Ia3),
    /// Keys and values before each block's own (Li and Liang, 2021, arXiv:2101.00190).
    #[serde(alias = "prefix_tuning")]
    Prefix(Virtual),
    /// Embeddings before each sequence's own (Lester et al., 2021, arXiv:2104.08691).
    #[serde(alias = "prompt_tuning")]
    Prompt(Virtual),
}

/// LoRA (Hu et al., 2021, arXiv:2106.09685): a targeted layer gives `W x + (alpha / rank) B A x`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Lora {
    /// Of `A` and `B`.
    pub rank: NonZeroUsize,
    /// The addition is scaled by this over the rank.
    pub alpha: Positive,
    /// Of the input to `A`.
    pub dropout: Fraction,
    /// Divide by the root of the rank (Kalajdzievski, 2023, arXiv:2312.03732).
    pub rslora: bool,
    /// Ends of layer names, as in peft. If there are none, the architecture's query and value projections.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(extend("type" = ["array", "string"]))]
    pub targets: Vec<String>,
}

/// IA3 (Liu et al., 2022, arXiv:2205.05638): each output of a targeted layer has a factor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Ia3 {
    /// Ends of layer names, as in peft. If there are none, the architecture's usual ones.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(extend("type" = ["array", "string"]))]
    pub targets: Vec<String>,
    /// The targets whose inputs have the factors instead. If not given, those that end a feed-forward part.
    pub feed_forward: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Virtual {
    /// How many positions are learnt.
    pub tokens: NonZeroUsize,
}

impl Default for Lora {
    fn default() -> Self {
        let rank = NonZeroUsize::new(8).expect("eight is not zero");
        Self { rank, alpha: Positive(16.0), dropout: Fraction(0.0), rslora: false, targets: Vec::new() }
    }
}

impl Default for Virtual {
    fn default() -> Self {
        Self { tokens: NonZeroUsize::new(20).expect("twenty is not zero") }
    }
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a layer's name, or a list of names")]
    enum Names {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Names::deserialize(deserializer)? {
        Names::One(name) => vec![name],
        Names::Many(names) => names,
    })
}

impl Adapter {
    /// Fills in what the architecture decides.
    pub(super) fn resolve(&mut self, architecture: &Architecture) -> Result<()> {
        const MOST_RANK: usize = 1 << 16;
        let or_usual = |targets: &mut Vec<String>, usual: &[&str]| {
            if targets.is_empty() {
                targets.extend(usual.iter().map(ToString::to_string));
            }
        };
        match self {
            Self::Lora(lora) => {
                ensure!(lora.rank.get() <= MOST_RANK, "`rank` is over the limit of {MOST_RANK}");
                or_usual(&mut lora.targets, architecture.usual_lora_targets);
            }
            Self::Ia3(Ia3 { targets, feed_forward }) => {
                or_usual(targets, architecture.usual_ia3_targets);
                let last = architecture.usual_ia3_targets[architecture.usual_ia3_targets.len() - 1];
                let ends_feed_forward = |target: &&String| is_named_by(last, target) || is_named_by(target, last);
                let usual = || match targets.iter().any(|target| target == ALL_LINEAR) {
                    true => vec![last.to_owned()],
                    false => targets.iter().filter(ends_feed_forward).cloned().collect(),
                };
                feed_forward.get_or_insert_with(usual);
            }
            Self::Prefix(_) => {
                ensure!(architecture.takes_prefix, "peft has no prefix tuning for {}; use prompt", architecture.class)
            }
            Self::Prompt(_) => {}
        }
        Ok(())
    }

    /// The positions that come before a text's own: those of a prefix, and those of a prompt.
    pub(super) fn virtual_tokens(&self) -> [usize; 2] {
        match self {
            Self::Prefix(prefix) => [prefix.tokens.get(), 0],
            Self::Prompt(prompt) => [0, prompt.tokens.get()],
            _ => [0, 0],
        }
    }

    /// Whether a model with one can go on with the other's values.
    pub(super) fn has_the_form_of(&self, other: &Self) -> bool {
        let form = |adapter: &Self| {
            let mut form = adapter.clone();
            match &mut form {
                Self::Lora(lora) => {
                    lora.dropout = Fraction(0.0);
                    lora.targets.sort();
                }
                Self::Ia3(Ia3 { targets, feed_forward }) => {
                    [targets].into_iter().chain(feed_forward).for_each(|names| names.sort())
                }
                _ => {}
            }
            form
        };
        form(self) == form(other)
    }

    fn targets(&self) -> &[String] {
        match self {
            Self::Lora(Lora { targets, .. }) | Self::Ia3(Ia3 { targets, .. }) => targets,
            _ => &[],
        }
    }
}

impl Lora {
    fn scale(&self) -> f64 {
        let rank = self.rank.get() as f64;
        self.alpha.0 / if self.rslora { rank.sqrt() } else { rank }
    }
}

/// Whether `target` is the layer's whole name or its last dotted parts.
fn is_named_by(layer: &str, target: &str) -> bool {
    layer.strip_suffix(target).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}
