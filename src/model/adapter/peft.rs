//! peft's folder of an adapter.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};
use tch::Tensor;

use super::{ALL_LINEAR, Adapter, Ia3, PREFIX, PROMPT, is_named_by};
use crate::model::builder::Built;
use crate::model::layers::{Addition, Orientation};
use crate::model::pretrained::read_json;
use crate::model::stored::Stored;
use crate::settings::parse;

pub const CONFIG: &str = "adapter_config.json";
pub const WEIGHTS: &str = "adapter_model.safetensors";

/// Keys that are read, that the weights' names and shapes make needless, or that say only how the adapter began.
const KNOWN_KEYS: &str = "peft_type peft_version task_type base_model_name_or_path revision inference_mode auto_mapping \
    modules_to_save target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out r lora_alpha \
    lora_dropout use_rslora init_lora_weights megatron_core qalora_group_size eva_config feedforward_modules \
    init_ia3_weights num_virtual_tokens token_dim num_layers num_attention_heads num_transformer_submodules \
    prefix_projection prompt_tuning_init prompt_tuning_init_text tokenizer_name_or_path tokenizer_kwargs init_weights \
    encoder_hidden_size encoder_num_layers encoder_dropout encoder_reparameterization_type merge_weights";
/// The other ways to start LoRA change the base model's weights too.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub struct SavedAdapter {
    pub adapter: Adapter,
    pub base: Option<String>,
    /// Such as `CAUSAL_LM`.
    pub task: Option<String>,
    /// The outputs of the classifier that it holds, if any.
    pub classes: Option<usize>,
}

impl SavedAdapter {
    pub fn read(folder: &Path) -> Result<Self> {
        let (config, mut stored) = (read_json(&folder.join(CONFIG))?, Stored::default());
        stored.overlay(folder)?;
        Self::interpret(&config, &stored).with_context(|| folder.join(CONFIG).display().to_string())
    }

    fn interpret(config: &Map<String, Value>, stored: &Stored) -> Result<Self> {
        let get = |key: &str| config.get(key).unwrap_or_default();
        let is_set = |value: &Value| ![json!(null), json!(false), json!({}), json!([]), json!("none")].contains(value);
        // A list that other keys or a pattern narrow down is replaced by the layers that have weights.
        let layers_with = |is_wanted: &dyn Fn(&[i64]) -> bool, key: &str| {
            let tensors = stored.overlaid().filter(|name| stored.find(name).is_some_and(|(_, shape)| is_wanted(shape)));
            let layers: BTreeSet<&str> =
                tensors.filter_map(|name| Some(name.split_once(".lora_").or(name.split_once(".ia3_l"))?.0)).collect();
            let listed =
                get(key).as_array().filter(|_| !is_set(get("exclude_modules")) && !is_set(get("layers_to_transform")));
            let is_used = |target: &&str| layers.iter().any(|layer| is_named_by(layer, target));
            listed.map_or_else(
                || json!(layers),
                |listed| listed.iter().filter_map(Value::as_str).filter(is_used).collect(),
            )
        };
        let targets = layers_with(&|_| true, "target_modules");
        let tokens = json!({"tokens": get("num_virtual_tokens")});
        let adapter = match get("peft_type").as_str().context("it has no `peft_type`")? {
            "LORA" => json!({"lora": {
                "rank": get("r"), "alpha": get("lora_alpha"), "dropout": get("lora_dropout").as_f64().unwrap_or(0.0),
                "rslora": get("use_rslora") == true, "targets": targets,
            }}),
            "IA3" => {
                json!({"ia3": {"targets": targets, "feed_forward": layers_with(&|shape| shape.first() == Some(&1), "feedforward_modules")}})
            }
            "PREFIX_TUNING" => json!({"prefix": tokens}),
            // What P-tuning saves is its encoder's output.
            "PROMPT_TUNING" | "P_TUNING" => json!({"prompt": tokens}),
            other => bail!("{other} is not implemented; merge it into its base model with peft"),
        };
        let changes_base = |key: &str, value: &Value| {
            key == "init_lora_weights" && value.as_str().is_some_and(|start| !PLAIN_STARTS.contains(&start))
        };
        for (key, value) in config.iter().filter(|(_, value)| is_set(value)) {
            ensure!(
                KNOWN_KEYS.split_whitespace().any(|known| known == key) && !changes_base(key, value),
                "`{key}` is {value}, which is not implemented; merge the adapter into its base model with peft"
            );
        }
        let head = ["classifier.weight", "classifier.out_proj.weight", "score.weight"]
            .into_iter()
            .find_map(|name| stored.find(name));
        Ok(Self {
            adapter: parse(adapter)?,
            base: get("base_model_name_or_path").as_str().filter(|name| !name.is_empty()).map(String::from),
            task: get("task_type").as_str().map(String::from),
            classes: head.and_then(|(_, shape)| shape.first()).map(|&rows| rows as usize),
        })
    }
}

/// A saved tensor's name in the model.
pub fn own_name(saved: &str) -> &str {
    // A prompt's other tensors lack the `model.`, and none that we read is within a module of that name.
    saved.strip_prefix("base_model.model.").or(saved.strip_prefix("base_model.")).unwrap_or(saved)
}

impl Adapter {
    /// Gives the tensors the names that peft saves them under.
    pub(in crate::model) fn saved_tensors(&self, mut tensors: Vec<(String, Tensor)>) -> Vec<(String, Tensor)> {
        let mut prefixes: Vec<(String, Tensor)> =
            tensors.extract_if(.., |(name, _)| name.starts_with(PREFIX)).collect();
        prefixes.sort_by(|a, b| natord::compare(&a.0, &b.0));
        if !prefixes.is_empty() {
            tensors.push((PROMPT.to_owned(), Tensor::cat(&Vec::from_iter(prefixes.iter().map(|(_, own)| own)), 1)));
        }
        let start = if self.virtual_tokens() == [0, 0] { "base_model.model." } else { "base_model." };
        tensors.iter_mut().filter(|(name, _)| name != PROMPT).for_each(|(name, _)| name.insert_str(0, start));
        tensors
    }

    pub(in crate::model) fn saved_config(&self, built: &Built, base: &str, task: &str) -> Value {
        let layers = |is_wanted: fn(&Addition) -> bool| {
            Vec::from_iter(built.adapted.iter().filter(|layer| is_wanted(&layer.addition)).map(|layer| &layer.name))
        };
        let are_listed = !self.targets().iter().any(|target| target == ALL_LINEAR);
        let targets = if are_listed { json!(self.targets()) } else { json!(layers(|_| true)) };
        let is_transposed = built.adapted.iter().any(|layer| layer.orientation == Some(Orientation::InputsFirst));
        let sizes = |tokens: usize, width: i64, heads: i64| {
            json!({
                "num_virtual_tokens": tokens, "token_dim": width, "num_attention_heads": heads,
                "num_layers": built.blocks.len(), "num_transformer_submodules": 1,
            })
        };
        let (kind, mut config) = match self {
            Self::Lora(lora) => (
                "LORA",
                json!({
                    "r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout, "use_rslora": lora.rslora,
                    "bias": "none", "target_modules": targets, "fan_in_fan_out": is_transposed,
                }),
            ),
            Self::Ia3(Ia3 { feed_forward, .. }) => {
                // peft wants them among the targets, word for word.
                let are_among = are_listed && feed_forward.iter().flatten().all(|name| self.targets().contains(name));
                let (targets, inputs) = match are_among {
                    true => (targets, json!(feed_forward)),
                    false => (
                        json!(layers(|_| true)),
                        json!(layers(|addition| matches!(addition, Addition::ScaledInputs(_)))),
                    ),
                };
                (
                    "IA3",
                    json!({"target_modules": targets, "feedforward_modules": inputs, "fan_in_fan_out": is_transposed}),
                )
            }
            Self::Prefix(prefix) => ("PREFIX_TUNING", sizes(prefix.tokens.get(), built.key_width, built.key_heads)),
            Self::Prompt(prompt) => (
                "PROMPT_TUNING",
                sizes(prompt.tokens.get(), built.layout.spec(built.additions[0]).shape[1], built.key_heads),
            ),
        };
        (config["peft_type"], config["task_type"]) = (kind.into(), task.into());
        (config["base_model_name_or_path"], config["inference_mode"]) = (base.into(), true.into());
        config["modules_to_save"] = json!((!built.new_modules.is_empty()).then_some(&built.new_modules));
        config
    }
}
