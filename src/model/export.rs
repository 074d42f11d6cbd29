//! Writing a trained model as a folder that transformers or peft opens.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use tch::{Kind, Tensor};

use super::adapter::peft;
use super::architectures::resnet::PREPROCESSOR;
use super::pretrained::{CONFIG, Pretrained, read_json};
use super::settings::Normalisation;
use super::source::TEMPLATE;
use super::{Head, Model, stored, tokenizer};
use crate::compute::{Param, Precision, write_tensors};

/// Weights go in files of about this size, of which one at a time is in memory.
pub const SHARD_BYTES: usize = 2 << 30;

impl Model {
    /// Makes `folder`, with the model whose trainable values are `flat`. Without `statistics`, it has its first.
    pub fn export(&self, flat: &Tensor, statistics: Option<&Tensor>, folder: &Path) -> Result<()> {
        self.describe(folder, Precision::Fp32, false)?;
        let mut tensors = self.layout.named(flat);
        for &param in &self.built.held_still {
            tensors.push((self.layout.spec(param).name.clone(), self.first_value(param)?.to_kind(Kind::Float)));
        }
        let statistics = statistics.map_or_else(|| self.starting_statistics(), |given| Ok(given.shallow_clone()))?;
        tensors.extend(self.layout.statistics().named(&statistics));
        if let Some(script) = &self.script {
            let values: HashMap<String, Tensor> = tensors.into_iter().collect();
            return script.export(|param| values[&self.layout.spec(param).name].shallow_clone(), folder);
        }
        // PyTorch expects this count beside a batch norm's statistics, and does not read it.
        let norms = self.layout.iter().filter_map(|(_, spec)| spec.name.strip_suffix("running_mean"));
        tensors.extend(norms.map(|norm| (format!("{norm}num_batches_tracked"), Tensor::from(0_i64))));
        let Some(adapter) = &self.settings.adapter else {
            return write_shards(tensors.into_iter().map(Ok), folder, SHARD_BYTES);
        };
        let base = self.settings.base.as_ref().unwrap_or(&self.settings.name);
        write_json(&folder.join(peft::CONFIG), &adapter.saved_config(&self.built, base, self.task_names().1))?;
        write_tensors(adapter.saved_tensors(tensors), &folder.join(peft::WEIGHTS))
    }

    /// Makes `folder`, with a whole model that does what this one does at its start with its adapter.
    pub fn export_merged(&self, folder: &Path, precision: Precision, shard_bytes: usize) -> Result<()> {
        ensure!(!self.built.adapted.is_empty(), "a prefix or a prompt changes no weight, so there is nothing to merge");
        let value = |param: Param| Ok(self.first_value(param)?.to_kind(Kind::Float));
        // An adapter on either end of a tied pair makes the two differ.
        let tied =
            self.built.tied.as_ref().filter(|(_, table)| self.built.adapted.iter().any(|layer| layer.weight == *table));
        self.describe(folder, precision, tied.is_some())?;
        let plain = self
            .layout
            .iter()
            .filter(|(param, _)| !self.built.additions.contains(param))
            .map(|(param, spec)| (spec.name.clone(), param));
        let tensors =
            plain.chain(tied.map(|(layer, table)| (format!("{layer}.weight"), *table))).map(|(name, param)| {
                let layer = self
                    .built
                    .adapted
                    .iter()
                    .find(|layer| name.rsplit_once('.').is_some_and(|(own, _)| own == layer.name));
                let merged = layer.map_or_else(|| value(param), |layer| layer.merged(param, value))?;
                Ok((name, merged.to_kind(precision.kind())))
            });
        write_shards(tensors, folder, shard_bytes)
    }

    /// The endings of transformers' class name and peft's task type.
    fn task_names(&self) -> (&'static str, &'static str) {
        match self.head_kind {
            Head::Example(_) => ("ForSequenceClassification", "SEQ_CLS"),
            Head::Token(_) => ("ForTokenClassification", "TOKEN_CLS"),
            Head::Boxes(_) => unreachable!("no transformer detects"),
            Head::NextToken | Head::Words { .. } => ("ForCausalLM", "CAUSAL_LM"),
        }
    }

    /// Makes the folder, with all but the weights.
    fn describe(&self, folder: &Path, precision: Precision, unties: bool) -> Result<()> {
        fs::create_dir_all(folder)?;
        let mut config = match &self.pretrained {
            None => self.describe_own(folder)?,
            Some(pretrained @ Pretrained { config, architecture, .. }) => {
                self.copy_tokenizer(pretrained, folder)?;
                let mut config = config.clone();
                for stale in
                    ["torch_dtype", "problem_type", "num_labels", "_num_labels", "id2label", "label2id", TEMPLATE]
                {
                    config.shift_remove(stale);
                }
                let class = format!("{}{}", architecture.class, self.task_names().0)
                    .replace("GPT2ForCausalLM", "GPT2LMHeadModel");
                let dtype = match precision {
                    Precision::Fp32 => "float32",
                    Precision::Bf16 => "bfloat16",
                    Precision::Fp16 => "float16",
                };
                config.extend([("architectures".into(), json!([class])), ("dtype".into(), dtype.into())]);
                config.extend(unties.then(|| ("tie_word_embeddings".into(), false.into())));
                config.extend(self.template.as_deref().map(|name| (TEMPLATE.into(), name.into())));
                Value::Object(config)
            }
        };
        let classes = self.head_kind.classes().iter().enumerate();
        if classes.len() > 0 {
            config["id2label"] = classes.clone().map(|(id, name)| (id.to_string(), json!(name))).collect();
            config["label2id"] = classes.map(|(id, name)| (name.clone(), json!(id))).collect();
        }
        write_json(&folder.join(CONFIG), &config)
    }

    /// The `config.json` of a model that is no transformer.
    fn describe_own(&self, folder: &Path) -> Result<Value> {
        let (mut config, mut form) =
            (json!({ "model_type": self.built_in, "images": self.images }), self.settings.form());
        form.norm.take_if(|norm| *norm == Normalisation::Batch {});
        if let Some((published, images)) = self.published.as_ref().zip(self.images.as_ref()) {
            let preprocessor;
            (config, preprocessor) = published.described(images, self.head_kind.classes(), form.norm.is_some());
            preprocessor.iter().try_for_each(|own| write_json(&folder.join(PREPROCESSOR), own))?;
        }
        let form: Map<String, Value> = serde_json::from_value(serde_json::to_value(form)?)?;
        form.into_iter().for_each(|(key, value)| config[key] = value);
        Ok(config)
    }

    fn copy_tokenizer(&self, pretrained: &Pretrained, folder: &Path) -> Result<()> {
        let from = pretrained.tokenizer_folder();
        for name in tokenizer::FILES.iter().filter(|name| from.join(name).exists()) {
            // `fs::copy` would carry over the cache's permissions.
            fs::write(folder.join(name), fs::read(from.join(name))?).with_context(|| format!("cannot write {name}"))?;
        }
        if !from.join(tokenizer::DEFINITION).exists() {
            tokenizer::definition_in(from)?
                .save(folder.join(tokenizer::DEFINITION), false)
                .map_err(|error| anyhow::anyhow!(error))?;
        }
        if matches!(self.head_kind, Head::Token(_)) {
            // Training gave a byte-level tokenizer a space before each word, so transformers must too.
            let path = folder.join(tokenizer::SETTINGS);
            let mut settings: Map<String, Value> = if path.exists() { read_json(&path)? } else { Map::new() };
            settings.insert("add_prefix_space".into(), true.into());
            write_json(&path, &settings.into())?;
        }
        Ok(())
    }
}

fn write_shards(
    tensors: impl Iterator<Item = Result<(String, Tensor)>>,
    folder: &Path,
    most_bytes: usize,
) -> Result<()> {
    let (mut tensors, mut files, mut total) = (tensors.peekable(), Map::new(), 0);
    for number in 1.. {
        let (mut shard, full) = (Vec::new(), total + most_bytes);
        while let Some((name, tensor)) = tensors.next_if(|_| total < full).transpose()? {
            total += tensor.numel() * tensor.kind().elt_size_in_bytes();
            shard.push((name, tensor));
        }
        if number == 1 && tensors.peek().is_none() {
            return write_tensors(shard, &folder.join(stored::SINGLE));
        } else if shard.is_empty() {
            break;
        }
        let file = format!("model-{number:05}.safetensors");
        files.extend(shard.iter().map(|(name, _)| (name.clone(), json!(file))));
        write_tensors(shard, &folder.join(file))?;
    }
    write_json(&folder.join(stored::INDEX), &json!({"metadata": {"total_size": total}, "weight_map": files}))
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    fs::write(path, format!("{value:#}\n")).with_context(|| format!("cannot write {}", path.display()))
}
