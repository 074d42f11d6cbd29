//! Writing a trained model as a folder that transformers or peft opens.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};
use tch::{Kind, Tensor};

use super::adapter::{self, Adapter, Lora};
use super::pretrained::{CONFIG, Pretrained, read_json};
use super::{Head, ImageFormat, Model, ModelSettings, stored, tokenizer};
use crate::compute::{Param, write_tensors};

/// What the folder must say besides the weights.
pub struct Description {
    pub settings: ModelSettings,
    pub pretrained: Option<Pretrained>,
    pub head: Head,
    pub images: Option<ImageFormat>,
    pub held_still: Vec<Param>,
    pub new_modules: BTreeSet<String>,
    pub has_transposed_lora: bool,
}

impl Model {
    /// Makes `folder`, with the model whose trainable values are `flat`.
    pub fn export(&self, flat: &Tensor, folder: &Path) -> Result<()> {
        let description = &self.description;
        fs::create_dir_all(folder)?;
        write_json(&folder.join(CONFIG), &description.config())?;
        if let Some(pretrained) = &description.pretrained {
            description.copy_tokenizer(pretrained, folder)?;
        }
        let mut tensors = self.layout.named(flat);
        for &param in &description.held_still {
            tensors.push((self.layout.spec(param).name.clone(), self.first_value(param)?.to_kind(Kind::Float)));
        }
        match &description.settings.adapter {
            None => write_tensors(tensors, &folder.join(stored::SINGLE)),
            Some(Adapter::Lora(lora)) => {
                write_json(&folder.join(adapter::CONFIG), &description.peft_config(lora))?;
                tensors.iter_mut().for_each(|(name, _)| name.insert_str(0, "base_model.model."));
                write_tensors(tensors, &folder.join("adapter_model.safetensors"))
            }
        }
    }
}

impl Description {
    /// The endings of transformers' class name and peft's task type.
    fn task_names(&self) -> (&'static str, &'static str) {
        match self.head {
            Head::Example(_) => ("ForSequenceClassification", "SEQ_CLS"),
            Head::Token(_) => ("ForTokenClassification", "TOKEN_CLS"),
            Head::NextToken => ("ForCausalLM", "CAUSAL_LM"),
        }
    }

    fn config(&self) -> Value {
        let mut config = match &self.pretrained {
            None => json!({ "model_type": self.settings.name, "images": self.images }),
            Some(Pretrained { config, architecture, .. }) => {
                let mut config = config.clone();
                for stale in ["torch_dtype", "problem_type", "num_labels", "_num_labels", "id2label", "label2id"] {
                    config.shift_remove(stale);
                }
                let class = format!("{}{}", architecture.class, self.task_names().0)
                    .replace("GPT2ForCausalLM", "GPT2LMHeadModel");
                config.extend([("architectures".into(), json!([class])), ("dtype".into(), "float32".into())]);
                Value::Object(config)
            }
        };
        let classes = self.head.classes().iter().enumerate();
        if classes.len() > 0 {
            config["id2label"] = classes.clone().map(|(id, name)| (id.to_string(), json!(name))).collect();
            config["label2id"] = classes.map(|(id, name)| (name.clone(), json!(id))).collect();
        }
        config
    }

    fn peft_config(&self, lora: &Lora) -> Value {
        json!({
            "peft_type": "LORA",
            "task_type": self.task_names().1,
            "base_model_name_or_path": self.settings.name,
            "inference_mode": true,
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": lora.targets,
            "fan_in_fan_out": self.has_transposed_lora,
            "modules_to_save": (!self.new_modules.is_empty()).then_some(&self.new_modules),
        })
    }

    fn copy_tokenizer(&self, pretrained: &Pretrained, folder: &Path) -> Result<()> {
        for name in tokenizer::FILES.iter().filter(|name| pretrained.folder.join(name).exists()) {
            // `fs::copy` would carry over the cache's permissions.
            fs::write(folder.join(name), fs::read(pretrained.folder.join(name))?)
                .with_context(|| format!("cannot write {name}"))?;
        }
        if matches!(self.head, Head::Token(_)) {
            // Training gave a byte-level tokenizer a space before each word, so transformers must too.
            let path = folder.join(tokenizer::SETTINGS);
            let mut settings: Map<String, Value> = if path.exists() { read_json(&path)? } else { Map::new() };
            settings.insert("add_prefix_space".into(), true.into());
            write_json(&path, &settings.into())?;
        }
        Ok(())
    }
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    fs::write(path, format!("{value:#}\n")).with_context(|| format!("cannot write {}", path.display()))
}
