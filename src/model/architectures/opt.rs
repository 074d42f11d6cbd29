//! OPT (Zhang et al., 2022). The model of 350M has its norms after the branches, and narrower embeddings.

use anyhow::Result;
use serde::Deserialize;

use super::{Architecture, Blueprint, Count, DecoderHead, Network, head_width, with_defaults};
use crate::model::builder::{Builder, Size};
use crate::model::layers::{Activation, Attention, Block, Embedding, FeedForward, NormOrder, Projections, Residual};
use crate::model::{Geometry, Head};
use crate::settings::Fraction;

pub const OPT: Architecture = Architecture {
    model_type: "opt",
    class: "OPT",
    usual_lora_targets: &["q_proj", "v_proj"],
    usual_ia3_targets: &["q_proj", "k_proj", "fc2"],
    takes_prefix: true,
    // transformers never reads `activation_dropout`.
    inert_keys: "pad_token_id is_decoder activation_dropout",
    fixed_keys: r#"{"layerdrop": 0.0, "layer_norm_elementwise_affine": true}"#,
    read: |config| Ok(Box::new(with_defaults::<Opt>(config, DEFAULTS)?)),
};

const DEFAULTS: &str = r#"{"activation_function": "relu", "max_position_embeddings": 2048, "do_layer_norm_before": true,
    "dropout": 0.1, "attention_dropout": 0, "init_std": 0.02, "enable_bias": true, "tie_word_embeddings": true}"#;
const EPSILON: f64 = 1e-5;
const FIRST_POSITION: i64 = 2;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Opt {
    vocab_size: Count,
    hidden_size: Count,
    word_embed_proj_dim: Option<Count>,
    num_hidden_layers: usize,
    num_attention_heads: Count,
    ffn_dim: Count,
    max_position_embeddings: Count,
    activation_function: Activation,
    do_layer_norm_before: bool,
    #[serde(default, rename = "_remove_final_layer_norm")]
    lacks_final_norm: bool,
    dropout: Fraction,
    attention_dropout: Fraction,
    init_std: f64,
    enable_bias: bool,
    tie_word_embeddings: bool,
}

impl Blueprint for Opt {
    fn geometry(&self) -> Geometry {
        let (vocabulary, positions) = (self.vocab_size.0 as usize, self.max_position_embeddings.0 as usize);
        Geometry { vocabulary, positions, causal: true, ..Geometry::default() }
    }

    fn build(&self, builder: &mut Builder, head: &Head) -> Result<Network> {
        let (width, vocabulary, name) =
            (self.hidden_size.0, self.vocab_size.0, |part: &str| format!("model.decoder.{part}"));
        let narrow = self.word_embed_proj_dim.map_or(width, |narrow| narrow.0);
        let projection = |builder: &mut Builder, part, size: Size| {
            (narrow != width).then(|| builder.linear(&name(part), size.bias(false))).transpose()
        };
        let tokens = builder.table(&name("embed_tokens"), vocabulary, narrow)?;
        let positions =
            builder.table(&name("embed_positions"), self.max_position_embeddings.0 + FIRST_POSITION, width)?;
        let embedding = Embedding {
            projection: projection(builder, "project_in", Size::new(narrow, width))?,
            positions: Some((positions, FIRST_POSITION)),
            ..Embedding::of_tokens(tokens)
        };
        let mut body = builder.stack(embedding, self.num_hidden_layers, |builder, layer| self.block(builder, layer))?;
        if self.do_layer_norm_before && !self.lacks_final_norm {
            body.push(Box::new(builder.layer_norm(&name("final_layer_norm"), width, EPSILON)?));
        }
        body.push(Box::new(projection(builder, "project_out", Size::new(width, narrow))?));
        let (is_tied, deviation) = (self.tie_word_embeddings, self.init_std);
        let decoder_head = DecoderHead {
            tokens,
            width: narrow,
            vocabulary,
            is_tied,
            token_layer: None,
            token_dropout: None,
            deviation,
        };
        Ok(Network { body, head: decoder_head.build(builder, head)? })
    }
}

impl Opt {
    fn block(&self, builder: &mut Builder, layer: usize) -> Result<Block> {
        let name = |part: &str| format!("model.decoder.layers.{layer}.{part}");
        let (width, inner) = (self.hidden_size.0, self.ffn_dim.0);
        let mut linear =
            |part, inputs, outputs| builder.linear(&name(part), Size::new(inputs, outputs).bias(self.enable_bias));
        let feed_forward = FeedForward {
            up: linear("fc1", width, inner)?,
            activation: self.activation_function,
            gate: None,
            down: linear("fc2", inner, width)?,
        };
        let mut square = |part| linear(part, width, width);
        let attention = Attention {
            projections: Projections::Separate([
                square("self_attn.q_proj")?,
                square("self_attn.k_proj")?,
                square("self_attn.v_proj")?,
            ]),
            output: square("self_attn.out_proj")?,
            head_width: head_width(self.hidden_size, self.num_attention_heads)?,
            dropout: builder.attention_dropout(self.attention_dropout, self.num_attention_heads.0),
        };
        Ok(Block {
            entry: None,
            order: if self.do_layer_norm_before { NormOrder::Before } else { NormOrder::After },
            attention: Residual {
                branch: attention,
                dropout: builder.dropout(self.dropout),
                norm: builder.layer_norm(&name("self_attn_layer_norm"), width, EPSILON)?,
            },
            feed_forward: Residual {
                branch: feed_forward,
                dropout: builder.dropout(self.dropout),
                norm: builder.layer_norm(&name("final_layer_norm"), width, EPSILON)?,
            },
        })
    }
}
