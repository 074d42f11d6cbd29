//! PanGu-alpha (Zeng et al., 2021, arXiv:2104.12369): GPT's blocks, and a last one whose queries come from positions.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Architecture, Blueprint, Count, DecoderHead, Network, head_width, with_defaults};
use crate::model::builder::{Builder, Size};
use crate::model::layers::{Activation, Attention, Block, Embedding, FeedForward, NormOrder, Projections, Residual};
use crate::model::{Geometry, Head};
use crate::settings::Fraction;

pub const PANGU: Architecture = Architecture {
    model_type: "pangu",
    class: "PanGu",
    usual_lora_targets: &["query", "value"],
    usual_ia3_targets: &["key", "value", "down"],
    takes_prefix: true,
    inert_keys: "",
    fixed_keys: "{}",
    read: |config| Ok(Box::new(with_defaults::<PanGu>(config, r#"{"positions": 1024, "dropout": 0.1}"#)?)),
};

/// The models that start from random weights: width, layers with the query layer, and heads.
const SIZES: [(&str, [u32; 3]); 6] = [
    ("pangu_tiny", [128, 4, 4]),
    ("pangu_350m", [1280, 16, 32]),
    ("pangu_1.3b", [2560, 16, 32]),
    ("pangu_2.6b", [2560, 32, 32]),
    ("pangu_13b", [5120, 40, 40]),
    ("pangu_200b", [16384, 64, 128]),
];
const EPSILON: f64 = 1e-5;

/// The `config.json` of the model of this name, but for what its tokenizer decides.
pub fn config_of(name: &str) -> Option<Value> {
    let (_, [width, layers, heads]) = SIZES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))?;
    Some(json!({"model_type": PANGU.model_type, "width": width, "layers": layers, "heads": heads}))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PanGu {
    vocab_size: Count,
    positions: Count,
    width: Count,
    layers: usize,
    heads: Count,
    dropout: Fraction,
}

impl Blueprint for PanGu {
    fn geometry(&self) -> Geometry {
        let (vocabulary, positions) = (self.vocab_size.0 as usize, self.positions.0 as usize);
        Geometry { vocabulary, positions, causal: true, restarts: true, ..Geometry::default() }
    }

    fn build(&self, builder: &mut Builder, head: &Head) -> Result<Network> {
        let (width, vocabulary) = (self.width.0, self.vocab_size.0);
        let tokens = builder.table("pangu.words", vocabulary, width)?;
        let embedding = Embedding {
            positions: Some((builder.table("pangu.positions", self.positions.0, width)?, 0)),
            dropout: builder.dropout(self.dropout),
            ..Embedding::of_tokens(tokens)
        };
        let body = builder.stack(embedding, self.layers, |builder, layer| self.block(builder, layer))?;
        builder.built.blocks_of_head = 1;
        let decoder_head = DecoderHead {
            tokens,
            width,
            vocabulary,
            is_tied: true,
            token_layer: Some("classifier"),
            token_dropout: None,
            deviation: 0.02,
        };
        Ok(Network { body, head: decoder_head.build(builder, head)? })
    }
}

impl PanGu {
    fn block(&self, builder: &mut Builder, layer: usize) -> Result<Block> {
        let (width, is_last, name) =
            (self.width.0, layer + 1 == self.layers, |part: &str| format!("pangu.layers.{layer}.{part}"));
        let mut linear = |part, inputs, outputs| builder.linear(&name(part), Size::new(inputs, outputs));
        let feed_forward = FeedForward {
            up: linear("up", width, 4 * width)?,
            activation: Activation::Gelu,
            gate: None,
            down: linear("down", 4 * width, width)?,
        };
        let mut square = |part| linear(part, width, width);
        let (three, output) = ([square("query")?, square("key")?, square("value")?], square("output")?);
        let projections = match is_last {
            true => Projections::ByPosition(builder.table(&name("query_positions"), self.positions.0, width)?, three),
            false => Projections::Separate(three),
        };
        let (head_width, dropout) =
            (head_width(self.width, self.heads)?, builder.attention_dropout(self.dropout, self.heads.0));
        let mut norm = |part| builder.layer_norm(&name(part), width, EPSILON);
        let (entry, first, second) =
            (is_last.then(|| norm("entry_norm")).transpose()?, norm("attention_norm")?, norm("feed_forward_norm")?);
        Ok(Block {
            entry,
            order: NormOrder::Before,
            attention: Residual {
                branch: Attention { projections, head_width, dropout, output },
                dropout: builder.dropout(self.dropout),
                norm: first,
            },
            feed_forward: Residual { branch: feed_forward, dropout: builder.dropout(self.dropout), norm: second },
        })
    }
}
