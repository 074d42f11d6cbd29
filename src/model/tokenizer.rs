//! A pretrained model's tokenizer.

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use tokenizers::{DecoderWrapper, EncodeInput, Encoding};

use super::pretrained::{Pretrained, read_json};

const DEFINITION: &str = "tokenizer.json";
pub(super) const SETTINGS: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
/// Fetched with a model, and copied beside a trained one.
pub(super) const FILES: [&str; 4] = [DEFINITION, SETTINGS, SPECIAL_TOKENS, "chat_template.jinja"];

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    end: Option<u32>,
    unknown: Option<String>,
    vocabulary: usize,
}

impl Tokenizer {
    pub fn load(model: &Pretrained) -> Result<Self> {
        let path = model.folder.join(DEFINITION);
        ensure!(
            path.exists(),
            "{} has no {DEFINITION}; load the tokenizer in transformers and call `save_pretrained` to write one",
            model.folder.display()
        );
        let mut inner =
            tokenizers::Tokenizer::from_file(&path).map_err(|error| anyhow!("{}: {error}", path.display()))?;
        // Some files ask for padding or truncation, and both are ours to decide.
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;

        let paths = [SETTINGS, SPECIAL_TOKENS].map(|name| model.folder.join(name));
        let settings: Vec<Value> =
            paths.iter().filter(|path| path.exists()).map(|path| read_json(path)).collect::<Result<_>>()?;
        let named = |key: &str| settings.iter().find_map(|file| file[key].as_str().or(file[key]["content"].as_str()));
        let configured = model.config.get("eos_token_id").and_then(|ids| ids.as_u64().or(ids[0].as_u64()));
        let end = named("eos_token").and_then(|token| inner.token_to_id(token)).or(configured.map(|id| id as u32));
        let unknown =
            named("unk_token").into_iter().chain(["[UNK]", "<unk>"]).find(|token| inner.token_to_id(token).is_some());
        Ok(Self { end, unknown: unknown.map(String::from), vocabulary: model.geometry().vocabulary, inner })
    }

    /// With byte offsets, and with the model's own start and separator tokens if `framed`.
    pub fn encode<'a>(&self, input: impl Into<EncodeInput<'a>>, framed: bool) -> Result<Encoding> {
        let encoding = self.inner.encode(input, framed).map_err(|error| anyhow!("the tokenizer failed: {error}"))?;
        if let Some((_, token)) =
            encoding.get_ids().iter().zip(encoding.get_tokens()).find(|(id, _)| **id as usize >= self.vocabulary)
        {
            anyhow::bail!(
                "the tokenizer gives `{token}`, which the model has no embedding for; they do not belong together"
            );
        }
        Ok(encoding)
    }

    /// Framed, and with at least one token for each word.
    pub fn encode_words(&self, words: &[impl AsRef<str>]) -> Result<Encoding> {
        // A byte-level vocabulary marks the start of a word by the space before it.
        let space = if matches!(self.inner.get_decoder(), Some(DecoderWrapper::ByteLevel(_))) { " " } else { "" };
        let mut words: Vec<String> = words.iter().map(|word| format!("{space}{}", word.as_ref())).collect();
        let encoding = self.encode(&words[..], true)?;
        let mut is_present = vec![false; words.len()];
        encoding.get_word_ids().iter().flatten().for_each(|&word| is_present[word as usize] = true);
        if !is_present.contains(&false) {
            return Ok(encoding);
        }
        // The normaliser removes a word such as a zero-width space.
        for (word, _) in words.iter_mut().zip(is_present).filter(|(_, is_present)| !is_present) {
            *word = self.unknown.clone().unwrap_or_else(|| "?".to_owned());
        }
        self.encode(&words[..], true)
    }

    /// The token that ends a document or a response.
    pub fn end(&self) -> Result<u32> {
        let end = self.end.filter(|&id| (id as usize) < self.vocabulary);
        end.context("the model has no end token; set `eos_token_id` in its config.json")
    }
}
