//! GPT-2 (Radford et al., 2019).

use anyhow::Result;
use serde::Deserialize;

use super::{Architecture, Blueprint, Count, DecoderHead, Network, head_width, with_defaults};
use crate::model::builder::{Builder, Size};
use crate::model::layers::{Activation, Attention, Block, Embedding, FeedForward, NormOrder, Projections, Residual};
use crate::model::{Geometry, Head};
use crate::settings::Fraction;

pub const GPT2: Architecture = Architecture {
    model_type: "gpt2",
    class: "GPT2",
    usual_lora_targets: &["c_attn"],
    usual_ia3_targets: &["c_attn", "mlp.c_proj"],
    takes_prefix: true,
    // `reorder_and_upcast_attn` asks for attention in fp32, which it is.
    inert_keys: "n_ctx n_special predict_special_tokens summary_* reorder_and_upcast_attn pad_token_id is_decoder",
    fixed_keys: r#"{"scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false}"#,
    read: |config| Ok(Box::new(with_defaults::<Gpt2>(config, DEFAULTS)?)),
};

const DEFAULTS: &str = r#"{"activation_function": "gelu_new", "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1,
    "n_positions": 1024, "layer_norm_epsilon": 1e-5, "initializer_range": 0.02, "tie_word_embeddings": true}"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Gpt2 {
    vocab_size: Count,
    n_positions: Count,
    n_embd: Count,
    n_layer: usize,
    n_head: Count,
    n_inner: Option<Count>,
    activation_function: Activation,
    resid_pdrop: Fraction,
    embd_pdrop: Fraction,
    attn_pdrop: Fraction,
    classifier_dropout: Option<Fraction>,
    layer_norm_epsilon: f64,
    initializer_range: f64,
    tie_word_embeddings: bool,
}

impl Blueprint for Gpt2 {
    fn geometry(&self) -> Geometry {
        let (vocabulary, positions) = (self.vocab_size.0 as usize, self.n_positions.0 as usize);
        Geometry { vocabulary, positions, causal: true, ..Geometry::default() }
    }

    fn build(&self, builder: &mut Builder, head: &Head) -> Result<Network> {
        let (width, vocabulary) = (self.n_embd.0, self.vocab_size.0);
        let tokens = builder.table("transformer.wte", vocabulary, width)?;
        let embedding = Embedding {
            positions: Some((builder.table("transformer.wpe", self.n_positions.0, width)?, 0)),
            dropout: builder.dropout(self.embd_pdrop),
            ..Embedding::of_tokens(tokens)
        };
        let mut body = builder.stack(embedding, self.n_layer, |builder, layer| self.block(builder, layer))?;
        body.push(Box::new(builder.layer_norm("transformer.ln_f", width, self.layer_norm_epsilon)?));
        let decoder_head = DecoderHead {
            tokens,
            width,
            vocabulary,
            is_tied: self.tie_word_embeddings,
            token_layer: Some("classifier"),
            token_dropout: self.classifier_dropout,
            deviation: self.initializer_range,
        };
        Ok(Network { body, head: decoder_head.build(builder, head)? })
    }
}

impl Gpt2 {
    fn block(&self, builder: &mut Builder, layer: usize) -> Result<Block> {
        let name = |part: &str| format!("transformer.h.{layer}.{part}");
        let width = self.n_embd.0;
        let inner = self.n_inner.map_or(4 * width, |inner| inner.0);
        let mut linear = |part, inputs, outputs| builder.linear(&name(part), Size::new(inputs, outputs).transposed());
        let feed_forward = FeedForward {
            up: linear("mlp.c_fc", width, inner)?,
            activation: self.activation_function,
            gate: None,
            down: linear("mlp.c_proj", inner, width)?,
        };
        let attention = Attention {
            projections: Projections::Fused(linear("attn.c_attn", width, 3 * width)?),
            output: linear("attn.c_proj", width, width)?,
            head_width: head_width(self.n_embd, self.n_head)?,
            dropout: builder.attention_dropout(self.attn_pdrop, self.n_head.0),
        };
        Ok(Block {
            entry: None,
            order: NormOrder::Before,
            attention: Residual {
                branch: attention,
                dropout: builder.dropout(self.resid_pdrop),
                norm: builder.layer_norm(&name("ln_1"), width, self.layer_norm_epsilon)?,
            },
            feed_forward: Residual {
                branch: feed_forward,
                dropout: builder.dropout(self.resid_pdrop),
                norm: builder.layer_norm(&name("ln_2"), width, self.layer_norm_epsilon)?,
            },
        })
    }
}
