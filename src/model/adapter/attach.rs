//! Declaring an adapter's parameters beside those of the layers that it changes, and merging the two again.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use tch::Tensor;

use super::{ALL_LINEAR, Adapter, Ia3, Lora, is_named_by};
use crate::compute::{Dropout, Param};
use crate::model::builder::{Builder, Size};
use crate::model::layers::{Addition, LowRank, Orientation, Table};
use crate::model::origin::Origin;
use crate::settings::unknown;

/// peft's name for a prompt, and for all blocks' prefixes side by side.
pub const PROMPT: &str = "prompt_embeddings";
/// How the name of one block's prefix starts.
pub const PREFIX: &str = "prefix.";
const OUTPUT_LAYER: &str = "lm_head";

/// A layer that an adapter changes.
pub struct Adapted {
    pub name: String,
    pub weight: Param,
    /// `None` for a table.
    pub orientation: Option<Orientation>,
    pub addition: Addition,
}

impl Builder<'_> {
    pub(in crate::model) fn adapt_linear(
        &mut self,
        name: &str,
        size: Size,
        weight: Param,
    ) -> Option<(Addition, Option<Dropout>)> {
        let adapter = self.adapter_of(name, name != OUTPUT_LAYER)?;
        let (addition, dropout) = match adapter {
            Adapter::Lora(lora) => {
                let origins = [Origin::Uniform { inputs: size.inputs }, Origin::Constant(0.0)];
                let factors = self.low_rank(
                    lora,
                    [format!("{name}.lora_A.weight"), format!("{name}.lora_B.weight")],
                    size,
                    origins,
                );
                (Addition::LowRank(factors), (lora.dropout.0 > 0.0).then(|| self.dropout_at(lora.dropout.0)).flatten())
            }
            Adapter::Ia3(Ia3 { feed_forward, .. }) => {
                let mut factors = |shape: [i64; 2]| self.added(format!("{name}.ia3_l"), &shape, Origin::Constant(1.0));
                match feed_forward.iter().flatten().any(|target| is_named_by(name, target)) {
                    true => (Addition::ScaledInputs(factors([1, size.inputs])), None),
                    false => (Addition::ScaledOutputs(factors([size.outputs, 1])), None),
                }
            }
            Adapter::Prefix(_) | Adapter::Prompt(_) => return None,
        };
        self.built.adapted.push(Adapted {
            name: name.to_owned(),
            weight,
            orientation: Some(size.orientation),
            addition,
        });
        Some((addition, dropout))
    }

    pub(in crate::model) fn adapt_table(&mut self, name: &str, size: Size, weight: Param) -> Option<LowRank> {
        let Some(Adapter::Lora(_)) = self.adapter else { return None };
        let Adapter::Lora(lora) = self.adapter_of(name, false)? else { return None };
        let (names, origins) = (
            ["A", "B"].map(|factor| format!("{name}.lora_embedding_{factor}")),
            [Origin::Constant(0.0), Origin::Normal { deviation: 1.0 }],
        );
        let factors = self.low_rank(lora, names, size, origins);
        let addition = Addition::LowRank(factors);
        self.built.adapted.push(Adapted { name: name.to_owned(), weight, orientation: None, addition });
        Some(factors)
    }

    /// It starts as the embeddings of random tokens, which the model can already read.
    pub(in crate::model) fn prompt(&mut self, tokens: Table) -> Option<Param> {
        let Some(Adapter::Prompt(prompt)) = self.adapter else { return None };
        let table = self.built.layout.spec(tokens.weight);
        let (shape, origin) = ([prompt.tokens.get() as i64, table.shape[1]], Origin::RowsOf(table.name.clone()));
        Some(self.added(PROMPT.to_owned(), &shape, origin))
    }

    /// It starts small, where it disturbs the model least.
    pub(in crate::model) fn prefix(&mut self, block: usize, blocks: usize, key_width: i64) -> Option<Param> {
        let Some(Adapter::Prefix(prefix)) = self.adapter else { return None };
        let [tokens, width] = [prefix.tokens.get() as i64, 2 * key_width];
        let origin = match self.stored.find(PROMPT) {
            Some((_, stored)) if stored == [tokens, blocks as i64 * width] => {
                Origin::Columns(PROMPT.to_owned(), block as i64 * width)
            }
            _ => Origin::Normal { deviation: 0.02 },
        };
        Some(self.added(format!("{PREFIX}{block}"), &[tokens, width], origin))
    }

    pub(in crate::model) fn check_targets(&self) -> Result<()> {
        for target in self.adapter.iter().flat_map(|adapter| adapter.targets()).filter(|target| *target != ALL_LINEAR) {
            if !self.adaptable.iter().any(|layer| is_named_by(layer, target)) {
                let ends: BTreeSet<&str> = self.adaptable.iter().filter_map(|layer| layer.rsplit('.').next()).collect();
                bail!("`model.adapter.targets`: {}", unknown("layer", target, &Vec::from_iter(ends)));
            }
        }
        if let Some(Adapter::Ia3(Ia3 { feed_forward: Some(names), .. })) = self.adapter
            && let Some(name) =
                names.iter().find(|name| !self.built.adapted.iter().any(|layer| is_named_by(&layer.name, name)))
        {
            bail!("`model.adapter.feed_forward`: `{name}` is not among the targets");
        }
        Ok(())
    }

    fn low_rank(&mut self, lora: &Lora, [down, up]: [String; 2], size: Size, [first, second]: [Origin; 2]) -> LowRank {
        let rank = lora.rank.get() as i64;
        LowRank {
            down: self.added(down, &[rank, size.inputs], first),
            up: self.added(up, &[size.outputs, rank], second),
            scale: lora.scale(),
        }
    }

    fn added(&mut self, name: String, shape: &[i64], otherwise: Origin) -> Param {
        let param = self.drawn(name, shape, otherwise);
        self.built.additions.push(param);
        param
    }
}

impl<'a> Builder<'a> {
    /// If it targets the layer.
    fn adapter_of(&mut self, layer: &str, is_among_all: bool) -> Option<&'a Adapter> {
        self.adaptable.push(layer.to_owned());
        let names = |target: &String| is_named_by(layer, target) || is_among_all && target == ALL_LINEAR;
        self.adapter.filter(|adapter| adapter.targets().iter().any(names))
    }
}

impl Adapted {
    /// What the layer's weight, or else its bias, must be for the layer to do alone what it does with the adapter.
    pub fn merged(&self, param: Param, value: impl Fn(Param) -> Result<Tensor>) -> Result<Tensor> {
        let outputs_first =
            |matrix: Tensor| if self.orientation == Some(Orientation::OutputsFirst) { matrix } else { matrix.tr() };
        Ok(match (self.addition, param == self.weight) {
            (Addition::LowRank(LowRank { down, up, scale }), true) => {
                value(param)? + outputs_first((value(up)? * scale).mm(&value(down)?))
            }
            (Addition::ScaledInputs(factors) | Addition::ScaledOutputs(factors), true) => {
                value(param)? * outputs_first(value(factors)?)
            }
            (Addition::ScaledOutputs(factors), false) => value(param)? * value(factors)?.view(-1),
            _ => value(param)?,
        })
    }
}
