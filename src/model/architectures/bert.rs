//! BERT (Devlin et al., 2018), and RoBERTa and XLM-R, which differ in their positions and their classifier.

use anyhow::{Result, bail};
use serde::Deserialize;

use super::{Architecture, Blueprint, Config, Count, NO_DECODER, Network, head_width, with_defaults};
use crate::model::builder::{Builder, Size};
use crate::model::layers::{Activation, Attention, Block, Embedding, FeedForward, NormOrder, Projections, Residual};
use crate::model::pass::Stages;
use crate::model::{Geometry, Head};
use crate::settings::Fraction;

pub const BERT: Architecture = Architecture {
    model_type: "bert",
    class: "Bert",
    usual_lora_targets: &["query", "value"],
    usual_ia3_targets: &["key", "value", "output.dense"],
    takes_prefix: true,
    inert_keys: "tie_word_embeddings directionality pooler_* sbert_*",
    fixed_keys: r#"{"position_embedding_type": "absolute", "is_decoder": false}"#,
    read: |config| read(config, "bert"),
};
pub const ROBERTA: Architecture =
    Architecture { model_type: "roberta", class: "Roberta", read: |config| read(config, "roberta"), ..BERT };
pub const XLM_ROBERTA: Architecture = Architecture { model_type: "xlm-roberta", class: "XLMRoberta", ..ROBERTA };

const DEFAULTS: &str = r#"{"hidden_act": "gelu", "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1,
    "max_position_embeddings": 512, "type_vocab_size": 2, "initializer_range": 0.02, "layer_norm_eps": 1e-12}"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Bert {
    #[serde(skip)]
    prefix: &'static str,
    vocab_size: Count,
    hidden_size: Count,
    num_hidden_layers: usize,
    num_attention_heads: Count,
    intermediate_size: Count,
    hidden_act: Activation,
    hidden_dropout_prob: Fraction,
    attention_probs_dropout_prob: Fraction,
    classifier_dropout: Option<Fraction>,
    max_position_embeddings: Count,
    type_vocab_size: Count,
    initializer_range: f64,
    layer_norm_eps: f64,
    pad_token_id: Option<u32>,
}

fn read(config: Config, prefix: &'static str) -> Result<Box<dyn Blueprint>> {
    Ok(Box::new(Bert { prefix, ..with_defaults(config, DEFAULTS)? }))
}

impl Blueprint for Bert {
    fn geometry(&self) -> Geometry {
        let positions = (self.max_position_embeddings.0 - self.first_position()).max(0) as usize;
        Geometry { vocabulary: self.vocab_size.0 as usize, positions, ..Geometry::default() }
    }

    fn build(&self, builder: &mut Builder, head: &Head) -> Result<Network> {
        let (width, name) = (self.hidden_size.0, |part: &str| format!("{}.embeddings.{part}", self.prefix));
        let (positions, segments) = (self.max_position_embeddings.0, self.type_vocab_size.0);
        let tokens = builder.table(&name("word_embeddings"), self.vocab_size.0, width)?;
        let embedding = Embedding {
            positions: Some((builder.table(&name("position_embeddings"), positions, width)?, self.first_position())),
            segments: Some((builder.table(&name("token_type_embeddings"), segments, width)?, segments)),
            norm: Some(builder.layer_norm(&name("LayerNorm"), width, self.layer_norm_eps)?),
            dropout: builder.dropout(self.hidden_dropout_prob),
            ..Embedding::of_tokens(tokens)
        };
        builder.only_looked_up(tokens);
        let body = builder.stack(embedding, self.num_hidden_layers, |builder, layer| self.block(builder, layer))?;
        Ok(Network { body, head: self.head(builder, head)? })
    }
}

impl Bert {
    fn is_roberta(&self) -> bool {
        self.prefix == "roberta"
    }

    /// RoBERTa counts positions from after its padding token's id.
    fn first_position(&self) -> i64 {
        if self.is_roberta() { i64::from(self.pad_token_id.unwrap_or(1)) + 1 } else { 0 }
    }

    fn block(&self, builder: &mut Builder, layer: usize) -> Result<Block> {
        let name = |part: &str| format!("{}.encoder.layer.{layer}.{part}", self.prefix);
        let (width, inner) = (self.hidden_size.0, self.intermediate_size.0);
        let mut square = |part| builder.linear(&name(part), Size::new(width, width));
        let attention = Attention {
            projections: Projections::Separate([
                square("attention.self.query")?,
                square("attention.self.key")?,
                square("attention.self.value")?,
            ]),
            output: square("attention.output.dense")?,
            head_width: head_width(self.hidden_size, self.num_attention_heads)?,
            dropout: builder.attention_dropout(self.attention_probs_dropout_prob, self.num_attention_heads.0),
        };
        let feed_forward = FeedForward {
            up: builder.linear(&name("intermediate.dense"), Size::new(width, inner))?,
            activation: self.hidden_act,
            gate: None,
            down: builder.linear(&name("output.dense"), Size::new(inner, width))?,
        };
        Ok(Block {
            entry: None,
            order: NormOrder::After,
            attention: Residual {
                branch: attention,
                dropout: builder.dropout(self.hidden_dropout_prob),
                norm: builder.layer_norm(&name("attention.output.LayerNorm"), width, self.layer_norm_eps)?,
            },
            feed_forward: Residual {
                branch: feed_forward,
                dropout: builder.dropout(self.hidden_dropout_prob),
                norm: builder.layer_norm(&name("output.LayerNorm"), width, self.layer_norm_eps)?,
            },
        })
    }

    fn head(&self, builder: &mut Builder, head: &Head) -> Result<Stages> {
        let (width, deviation) = (self.hidden_size.0, self.initializer_range);
        let (square, to_classes) = (Size::new(width, width), Size::new(width, head.classes().len() as i64));
        let rate = self.classifier_dropout.unwrap_or(self.hidden_dropout_prob);
        Ok(match head {
            Head::NextToken | Head::Words { .. } => bail!(NO_DECODER),
            Head::Boxes(_) => bail!(super::NO_DETECTOR),
            Head::Token(_) => vec![
                Box::new(builder.dropout(rate)),
                Box::new(builder.head_linear("classifier", to_classes, deviation)),
            ],
            Head::Example(_) if self.is_roberta() => vec![
                Box::new(builder.dropout(rate)),
                Box::new(builder.head_linear("classifier.dense", square, deviation)),
                Box::new(Activation::Tanh),
                Box::new(builder.dropout(rate)),
                Box::new(builder.head_linear("classifier.out_proj", to_classes, deviation)),
            ],
            Head::Example(_) => vec![
                Box::new(builder.optional_linear("bert.pooler.dense", square, deviation)?),
                Box::new(Activation::Tanh),
                Box::new(builder.dropout(rate)),
                Box::new(builder.head_linear("classifier", to_classes, deviation)),
            ],
        })
    }
}
