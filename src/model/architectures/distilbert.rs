//! DistilBERT (Sanh et al., 2019).

use anyhow::{Result, bail};
use serde::Deserialize;

use super::{Architecture, Blueprint, Count, NO_DECODER, Network, head_width, with_defaults};
use crate::model::builder::{Builder, Size};
use crate::model::layers::{Activation, Attention, Block, Embedding, FeedForward, NormOrder, Projections, Residual};
use crate::model::pass::Stages;
use crate::model::{Geometry, Head};
use crate::settings::Fraction;

pub const DISTILBERT: Architecture = Architecture {
    model_type: "distilbert",
    class: "DistilBert",
    usual_lora_targets: &["q_lin", "v_lin"],
    usual_ia3_targets: &["k_lin", "v_lin", "ffn.lin2"],
    takes_prefix: false,
    inert_keys: "tie_weights_ tie_word_embeddings qa_dropout pad_token_id",
    fixed_keys: r#"{"sinusoidal_pos_embds": false, "is_decoder": false}"#,
    read: |config| Ok(Box::new(with_defaults::<DistilBert>(config, DEFAULTS)?)),
};

const DEFAULTS: &str = r#"{"activation": "gelu", "dropout": 0.1, "attention_dropout": 0.1, "seq_classif_dropout": 0.2,
    "max_position_embeddings": 512, "initializer_range": 0.02}"#;
const EPSILON: f64 = 1e-12;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DistilBert {
    vocab_size: Count,
    dim: Count,
    n_layers: usize,
    n_heads: Count,
    hidden_dim: Count,
    activation: Activation,
    dropout: Fraction,
    attention_dropout: Fraction,
    seq_classif_dropout: Fraction,
    max_position_embeddings: Count,
    initializer_range: f64,
}

impl Blueprint for DistilBert {
    fn geometry(&self) -> Geometry {
        let (vocabulary, positions) = (self.vocab_size.0 as usize, self.max_position_embeddings.0 as usize);
        Geometry { vocabulary, positions, ..Geometry::default() }
    }

    fn build(&self, builder: &mut Builder, head: &Head) -> Result<Network> {
        let (width, name) = (self.dim.0, |part: &str| format!("distilbert.embeddings.{part}"));
        let tokens = builder.table(&name("word_embeddings"), self.vocab_size.0, width)?;
        let embedding = Embedding {
            positions: Some((builder.table(&name("position_embeddings"), self.max_position_embeddings.0, width)?, 0)),
            norm: Some(builder.layer_norm(&name("LayerNorm"), width, EPSILON)?),
            dropout: builder.dropout(self.dropout),
            ..Embedding::of_tokens(tokens)
        };
        builder.only_looked_up(tokens);
        let body = builder.stack(embedding, self.n_layers, |builder, layer| self.block(builder, layer))?;
        Ok(Network { body, head: self.head(builder, head)? })
    }
}

impl DistilBert {
    fn block(&self, builder: &mut Builder, layer: usize) -> Result<Block> {
        let name = |part: &str| format!("distilbert.transformer.layer.{layer}.{part}");
        let (width, inner) = (self.dim.0, self.hidden_dim.0);
        let mut square = |part| builder.linear(&name(part), Size::new(width, width));
        let attention = Attention {
            projections: Projections::Separate([
                square("attention.q_lin")?,
                square("attention.k_lin")?,
                square("attention.v_lin")?,
            ]),
            output: square("attention.out_lin")?,
            head_width: head_width(self.dim, self.n_heads)?,
            dropout: builder.attention_dropout(self.attention_dropout, self.n_heads.0),
        };
        let feed_forward = FeedForward {
            up: builder.linear(&name("ffn.lin1"), Size::new(width, inner))?,
            activation: self.activation,
            gate: None,
            down: builder.linear(&name("ffn.lin2"), Size::new(inner, width))?,
        };
        Ok(Block {
            entry: None,
            order: NormOrder::After,
            attention: Residual {
                branch: attention,
                dropout: None,
                norm: builder.layer_norm(&name("sa_layer_norm"), width, EPSILON)?,
            },
            feed_forward: Residual {
                branch: feed_forward,
                dropout: builder.dropout(self.dropout),
                norm: builder.layer_norm(&name("output_layer_norm"), width, EPSILON)?,
            },
        })
    }

    fn head(&self, builder: &mut Builder, head: &Head) -> Result<Stages> {
        let (width, deviation) = (self.dim.0, self.initializer_range);
        let mut stages: Stages = match head {
            Head::NextToken | Head::Words { .. } => bail!(NO_DECODER),
            Head::Boxes(_) => bail!(super::NO_DETECTOR),
            Head::Token(_) => vec![Box::new(builder.dropout(self.dropout))],
            Head::Example(_) => vec![
                Box::new(builder.head_linear("pre_classifier", Size::new(width, width), deviation)),
                Box::new(Activation::Relu),
                Box::new(builder.dropout(self.seq_classif_dropout)),
            ],
        };
        stages.push(Box::new(builder.head_linear(
            "classifier",
            Size::new(width, head.classes().len() as i64),
            deviation,
        )));
        Ok(stages)
    }
}
