//! A pretrained model's folder, and its `config.json`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::adapter::peft;
use super::architectures::{Architecture, Blueprint, PRETRAINED};
use super::packing::Geometry;
use crate::settings::read_text;

pub const CONFIG: &str = "config.json";

/// Keys that cannot change what a model computes in training: bookkeeping, settings for generation, and what describes
/// a head that we replace. A `*` stands for any text.
const INERT_KEYS: &str = "_* architectures model_type transformers* *_version dtype torch_dtype name_or_path \
    id2label label2id num_labels problem_type finetuning_task task_specific_params tokenizer_class prefix \
    bos_token_id eos_token_id eos_token_ids sep_token_id decoder_start_token_id forced_* \
    use_cache output_* return_dict return_dict_in_generate gradient_checkpointing torchscript use_bfloat16 \
    chunk_size_feed_forward attn_implementation tf_legacy_loss unsloth_* tie_encoder_decoder \
    do_sample early_stopping max_length min_length num_beams num_beam_groups num_return_sequences temperature top_k \
    top_p typical_p length_penalty repetition_penalty diversity_penalty no_repeat_ngram_size bad_words_ids \
    encoder_no_repeat_ngram_size remove_invalid_values exponential_decay_length_penalty suppress_tokens \
    begin_suppress_tokens";

/// Keys that any architecture may have, with the only value that we implement.
const FIXED_KEYS: &str = r#"{"add_cross_attention": false, "is_encoder_decoder": false, "pruned_heads": {}}"#;

pub struct Pretrained {
    pub folder: PathBuf,
    /// The folder of the adapter that the run starts from, if any.
    pub(super) adapter: Option<PathBuf>,
    /// The positions that an adapter takes before a text's own: a prefix's, and a prompt's.
    pub(super) virtual_tokens: [usize; 2],
    pub(super) config: Map<String, Value>,
    pub(super) architecture: &'static Architecture,
    pub(super) blueprint: Box<dyn Blueprint>,
}

impl Pretrained {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        if folder.join(peft::CONFIG).exists() {
            bail!("{} holds an adapter, not a whole model; merge it first with `fedmpi export`", folder.display());
        }
        let config: Map<String, Value> = read_json(&path)?;
        let (architecture, blueprint) = interpret(config.clone()).with_context(|| path.display().to_string())?;
        Ok(Self { folder: folder.to_owned(), adapter: None, virtual_tokens: [0, 0], config, architecture, blueprint })
    }

    /// A model that has no weights yet, with the vocabulary of the tokenizer in `folder`.
    pub(super) fn untrained(mut config: Value, folder: &Path) -> Result<Self> {
        config["vocab_size"] =
            super::tokenizer::definition_in(folder)?.get_vocab(true).into_values().max().map(|last| last + 1).into();
        if folder.join(CONFIG).exists() {
            config["eos_token_id"] = read_json::<Value>(&folder.join(CONFIG))?["eos_token_id"].take();
        }
        let config: Map<String, Value> = serde_json::from_value(config)?;
        let (architecture, blueprint) = interpret(config.clone())?;
        Ok(Self { folder: folder.to_owned(), adapter: None, virtual_tokens: [0, 0], config, architecture, blueprint })
    }

    pub fn geometry(&self) -> Geometry {
        let (plain, [prefix, prompt]) = (self.blueprint.geometry(), self.virtual_tokens);
        Geometry { positions: plain.positions.saturating_sub(prefix + prompt), prefix, prompt, ..plain }
    }

    /// An adapter may come with its own.
    pub(super) fn tokenizer_folder(&self) -> &Path {
        self.adapter
            .as_ref()
            .filter(|folder| folder.join(super::tokenizer::DEFINITION).exists())
            .unwrap_or(&self.folder)
    }
}

fn interpret(mut config: Map<String, Value>) -> Result<(&'static Architecture, Box<dyn Blueprint>)> {
    let model_type = config.get("model_type").and_then(Value::as_str).context("it has no `model_type`")?;
    let Some(architecture) = PRETRAINED.iter().find(|known| known.model_type == model_type) else {
        let known: Vec<&str> = PRETRAINED.iter().map(|known| known.model_type).chain(["resnet"]).collect();
        bail!("the model type `{model_type}` is not implemented; these are: {}", known.join(", "));
    };
    let matches = |key: &str, pattern: &str| match pattern.split_once('*') {
        Some((start, end)) => key.starts_with(start) && key.ends_with(end),
        None => key == pattern,
    };
    let inert = || INERT_KEYS.split_whitespace().chain(architecture.inert_keys.split_whitespace());
    // Of the keys with an underscore, only this one of OPT is no bookkeeping.
    config.retain(|key, _| key == "_remove_final_layer_norm" || !inert().any(|pattern| matches(key, pattern)));
    for fixed in [FIXED_KEYS, architecture.fixed_keys] {
        for (key, implemented) in serde_json::from_str::<Map<String, Value>>(fixed)? {
            if let Some(value) = config.shift_remove(&key).filter(|value| !value.is_null() && *value != implemented) {
                bail!("`{key}` is {value}, and only {implemented} is implemented");
            }
        }
    }
    let blueprint = (architecture.read)(config).context("a setting is not implemented")?;
    Ok((architecture, blueprint))
}

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("{} is not as expected", path.display()))
}
