//! Llama (Touvron et al., 2023) and SmolLM2; Mistral, which adds a sliding window; and Qwen2, which adds three biases.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::{Architecture, Blueprint, Config, Count, DecoderHead, Network, head_width, with_defaults};
use crate::model::builder::{Builder, Size};
use crate::model::layers::{
    Activation, Attention, Block, Embedding, FeedForward, NormOrder, Projections, Residual, RopeSettings, Rotary,
};
use crate::model::{Geometry, Head};
use crate::settings::{Fraction, Positive};

pub const LLAMA: Architecture = Architecture {
    model_type: "llama",
    class: "Llama",
    usual_lora_targets: &["q_proj", "v_proj"],
    usual_ia3_targets: &["k_proj", "v_proj", "down_proj"],
    takes_prefix: true,
    inert_keys: "pad_token_id is_decoder is_llama_config pretraining_tp max_sequence_length",
    fixed_keys: r#"{"rope_interleaved": false, "partial_rotary_factor": 1.0, "sliding_window": null}"#,
    read: |config| Llama::read(config)?.checked(),
};
pub const MISTRAL: Architecture = Architecture {
    model_type: "mistral",
    class: "Mistral",
    fixed_keys: r#"{"partial_rotary_factor": 1.0, "attention_bias": false, "mlp_bias": false}"#,
    read: |mut config| {
        config.entry("sliding_window").or_insert(4096.into());
        Llama::read(config)?.checked()
    },
    ..LLAMA
};
pub const QWEN2: Architecture = Architecture {
    model_type: "qwen2",
    class: "Qwen2",
    inert_keys: "pad_token_id is_decoder sliding_window max_window_layers",
    fixed_keys: r#"{"partial_rotary_factor": 1.0, "use_sliding_window": false, "use_mrope": false, "mlp_bias": false}"#,
    read: |config| Llama { projection_bias: true, ..Llama::read(config)? }.checked(),
    ..LLAMA
};

const DEFAULTS: &str = r#"{"hidden_act": "silu", "max_position_embeddings": 2048, "initializer_range": 0.02,
    "rms_norm_eps": 1e-6, "tie_word_embeddings": false, "rope_theta": 10000, "attention_bias": false, "mlp_bias": false,
    "attention_dropout": 0}"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Llama {
    /// A bias on the query, key and value, but not on attention's output.
    #[serde(skip)]
    projection_bias: bool,
    #[serde(skip)]
    rotary: Option<Rotary>,
    vocab_size: Count,
    hidden_size: Count,
    intermediate_size: Count,
    num_hidden_layers: usize,
    num_attention_heads: Count,
    num_key_value_heads: Option<Count>,
    head_dim: Option<Count>,
    hidden_act: Activation,
    max_position_embeddings: usize,
    initializer_range: f64,
    rms_norm_eps: f64,
    tie_word_embeddings: bool,
    rope_theta: Positive,
    rope_parameters: Option<RopeSettings>,
    rope_scaling: Option<RopeSettings>,
    sliding_window: Option<NonZeroUsize>,
    layer_types: Option<Vec<String>>,
    attention_bias: bool,
    mlp_bias: bool,
    attention_dropout: Fraction,
    classifier_dropout: Option<Fraction>,
}

impl Blueprint for Llama {
    fn geometry(&self) -> Geometry {
        Geometry {
            vocabulary: self.vocab_size.0 as usize,
            positions: self.max_position_embeddings,
            causal: true,
            window: self.sliding_window.map(usize::from),
            rotary: self.rotary.clone(),
            ..Geometry::default()
        }
    }

    fn build(&self, builder: &mut Builder, head: &Head) -> Result<Network> {
        let (width, vocabulary) = (self.hidden_size.0, self.vocab_size.0);
        let tokens = builder.table("model.embed_tokens", vocabulary, width)?;
        let mut body = builder
            .stack(Embedding::of_tokens(tokens), self.num_hidden_layers, |builder, layer| self.block(builder, layer))?;
        body.push(Box::new(builder.rms_norm("model.norm", width, self.rms_norm_eps)?));
        let decoder_head = DecoderHead {
            tokens,
            width,
            vocabulary,
            is_tied: self.tie_word_embeddings,
            token_layer: Some("score"),
            token_dropout: self.classifier_dropout,
            deviation: self.initializer_range,
        };
        Ok(Network { body, head: decoder_head.build(builder, head)? })
    }
}

impl Llama {
    fn read(config: Config) -> Result<Self> {
        with_defaults(config, DEFAULTS)
    }

    fn checked(mut self) -> Result<Box<dyn Blueprint>> {
        ensure!(
            self.layer_types.iter().flatten().all(|kind| kind == "full_attention"),
            "`layer_types` may hold only full_attention"
        );
        ensure!(
            self.num_attention_heads.0 % self.key_heads() == 0,
            "`num_key_value_heads` must divide `num_attention_heads`"
        );
        let rope = self.rope_scaling.clone().or(self.rope_parameters.clone()).unwrap_or_default();
        self.rotary = Some(Rotary::new(&rope, self.rope_theta, self.head_width()?, self.max_position_embeddings)?);
        Ok(Box::new(self))
    }

    fn key_heads(&self) -> i64 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads).0
    }

    fn head_width(&self) -> Result<i64> {
        self.head_dim.map_or_else(|| head_width(self.hidden_size, self.num_attention_heads), |width| Ok(width.0))
    }

    fn block(&self, builder: &mut Builder, layer: usize) -> Result<Block> {
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let (width, inner, head_width) = (self.hidden_size.0, self.intermediate_size.0, self.head_width()?);
        let (queries, keys) = (self.num_attention_heads.0 * head_width, self.key_heads() * head_width);
        let mut linear =
            |part, inputs, outputs, bias| builder.linear(&name(part), Size::new(inputs, outputs).bias(bias));
        let feed_forward = FeedForward {
            up: linear("mlp.up_proj", width, inner, self.mlp_bias)?,
            activation: self.hidden_act,
            gate: Some(linear("mlp.gate_proj", width, inner, self.mlp_bias)?),
            down: linear("mlp.down_proj", inner, width, self.mlp_bias)?,
        };
        let bias = self.attention_bias || self.projection_bias;
        let attention = Attention {
            projections: Projections::Separate([
                linear("self_attn.q_proj", width, queries, bias)?,
                linear("self_attn.k_proj", width, keys, bias)?,
                linear("self_attn.v_proj", width, keys, bias)?,
            ]),
            output: linear("self_attn.o_proj", queries, width, self.attention_bias && !self.projection_bias)?,
            head_width,
            dropout: builder.attention_dropout(self.attention_dropout, self.num_attention_heads.0),
        };
        let mut norm = |part| builder.rms_norm(&name(part), width, self.rms_norm_eps);
        Ok(Block {
            entry: None,
            order: NormOrder::Before,
            attention: Residual { branch: attention, dropout: None, norm: norm("input_layernorm")? },
            feed_forward: Residual { branch: feed_forward, dropout: None, norm: norm("post_attention_layernorm")? },
        })
    }
}
