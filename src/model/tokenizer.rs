//! A pretrained model's tokenizer.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value, json};
use tokenizers::{DecoderWrapper, EncodeInput, Encoding};

use super::chat::ChatTemplate;
use super::pretrained::{Pretrained, read_json};
use super::words::Words;
use crate::settings::read_text;

pub(super) const DEFINITION: &str = "tokenizer.json";
pub(super) const SETTINGS: &str = "tokenizer_config.json";
pub(super) const WORD_PIECES: &str = "vocab.txt";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";

/// Fetched with a model, and copied beside a trained one.
pub(super) const FILES: [&str; 4] = [DEFINITION, SETTINGS, SPECIAL_TOKENS, CHAT_TEMPLATE];

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The one that ends a document comes first.
    ends: Vec<u32>,
    special: HashSet<u32>,
    chat_template: Option<String>,
    /// Such as `eos_token`, for templates.
    named_tokens: Map<String, Value>,
    unknown: Option<String>,
    vocabulary: usize,
    alphabet: Option<&'static str>,
    pub words: Option<Words>,
}

impl Tokenizer {
    pub fn load(model: &Pretrained) -> Result<Self> {
        let folder = model.tokenizer_folder();
        let mut inner = definition_in(folder)?;
        // Some files ask for padding or truncation, and both are ours to decide.
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;

        let paths = [SETTINGS, SPECIAL_TOKENS].map(|name| folder.join(name));
        let settings: Vec<Value> =
            paths.iter().filter(|path| path.exists()).map(|path| read_json(path)).collect::<Result<_>>()?;
        let named = |key: &str| settings.iter().find_map(|file| file[key].as_str().or(file[key]["content"].as_str()));
        let (vocabulary, configured) =
            (model.geometry().vocabulary, model.config.get("eos_token_id").unwrap_or_default());
        let configured = configured.as_array().into_iter().flatten().chain([configured]).filter_map(Value::as_u64);
        let mut ends = Vec::from_iter(named("eos_token").and_then(|token| inner.token_to_id(token)));
        ends.extend(Vec::from_iter(configured.map(|id| id as u32).filter(|id| !ends.contains(id))));
        ends.retain(|&id| (id as usize) < vocabulary);
        let mut named_tokens: Map<String, Value> = ["bos_token", "pad_token", "unk_token"]
            .into_iter()
            .filter_map(|key| Some((key.to_owned(), named(key)?.into())))
            .collect();
        named_tokens.extend(ends.first().and_then(|&id| Some(("eos_token".to_owned(), inner.id_to_token(id)?.into()))));
        // The settings may list several templates by name.
        let listed = settings.iter().flat_map(|file| file["chat_template"].as_array()).flatten();
        let listed = listed.filter(|entry| entry["name"] == "default").find_map(|entry| entry["template"].as_str());
        let chat_template = match folder.join(CHAT_TEMPLATE) {
            path if path.exists() => Some(read_text(&path)?),
            _ => named("chat_template").or(listed).map(String::from),
        };
        let unknown =
            named("unk_token").into_iter().chain(["[UNK]", "<unk>"]).find(|token| inner.token_to_id(token).is_some());
        let special =
            inner.get_added_tokens_decoder().into_iter().filter_map(|(id, token)| token.special.then_some(id));
        let special = special.chain(ends.clone()).collect();
        let unknown = unknown.map(String::from);
        let mut tokenizer = Self {
            ends,
            special,
            chat_template,
            named_tokens,
            unknown,
            vocabulary,
            words: Words::of(&inner),
            inner,
            alphabet: None,
        };
        tokenizer.ends.extend(tokenizer.end_of_turn().filter(|id| !tokenizer.ends.contains(id)));
        Ok(tokenizer)
    }

    /// The first special token that the chat template puts after a reply, which a base model's settings may not name.
    fn end_of_turn(&self) -> Option<u32> {
        const REPLY: &str = "\u{f8f0}";
        let turns =
            [("user", "?"), ("assistant", REPLY)].map(|(role, content)| json!({"role": role, "content": content}));
        let text = self.chat_template(None).ok()?.render(turns.to_vec(), false).ok()?;
        self.encode(text.split_once(REPLY)?.1, false).ok()?.get_ids().iter().copied().find(|&id| self.is_special(id))
    }

    /// The first character ends a document, and the last stands for any that the alphabet lacks.
    pub fn of_characters(alphabet: &'static str) -> Result<Self> {
        let vocabulary: Map<String, Value> =
            alphabet.chars().zip(0..).map(|(letter, id)| (letter.into(), id.into())).collect();
        let unknown = alphabet.chars().last().map(String::from);
        let model = json!({"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": unknown});
        let inner = json!({"model": model, "decoder": {"type": "Fuse"}})
            .to_string()
            .parse()
            .map_err(|error| anyhow!("{error}"))?;
        let named_tokens = Map::from_iter([("eos_token".to_owned(), alphabet[..1].into())]);
        let (special, vocabulary) = (HashSet::from([0]), alphabet.len());
        Ok(Self {
            inner,
            ends: vec![0],
            special,
            chat_template: None,
            named_tokens,
            unknown,
            vocabulary,
            alphabet: Some(alphabet),
            words: None,
        })
    }

    /// Whether it reads single characters, and not all of these.
    pub fn lacks_characters_of(&self, text: &str) -> bool {
        self.alphabet.is_some_and(|alphabet| !text.chars().all(|letter| alphabet.contains(letter)))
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
        self.ends.first().copied().context("the model has no end token; set `eos_token_id` in its config.json")
    }

    /// All that end what the model generates.
    pub fn ends(&self) -> &[u32] {
        &self.ends
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special.contains(&id)
    }

    pub fn has_chat_template(&self) -> bool {
        self.chat_template.is_some()
    }

    /// The template with this source, or else the model's own.
    pub fn chat_template(&self, source: Option<&str>) -> Result<ChatTemplate> {
        let source =
            source.or(self.chat_template.as_deref()).context("the model has no chat template; use alpaca or vicuna")?;
        ChatTemplate::new(source, self.named_tokens.clone())
    }

    /// The text that `tokens` add to `before`, without special tokens. Alone, they might lose their first space.
    pub fn decode_after(&self, before: &[u32], tokens: &[u32]) -> Result<String> {
        let decode = |parts: &[&[u32]]| {
            let ids = Vec::from_iter(parts.concat().into_iter().filter(|&id| !self.is_special(id)));
            self.inner.decode(&ids, false).map_err(|error| anyhow!("the tokenizer failed: {error}"))
        };
        let before = &before[before.len().saturating_sub(4)..];
        let (start, whole) = (decode(&[before])?, decode(&[before, tokens])?);
        whole.strip_prefix(&start).map_or_else(|| decode(&[tokens]), |added| Ok(added.to_owned()))
    }
}

/// The names of those that would be read there.
pub(super) fn files_in(folder: &Path) -> impl Iterator<Item = &'static str> {
    FILES.into_iter().chain((!folder.join(DEFINITION).exists()).then_some(WORD_PIECES))
}

pub(super) fn definition_in(folder: &Path) -> Result<tokenizers::Tokenizer> {
    let path = folder.join(DEFINITION);
    if !path.exists() && folder.join(WORD_PIECES).exists() {
        return of_word_pieces(folder).with_context(|| folder.join(WORD_PIECES).display().to_string());
    }
    ensure!(
        path.exists(),
        "{} has no {DEFINITION} or {WORD_PIECES}; load the tokenizer in transformers and call `save_pretrained` to write one",
        folder.display()
    );
    tokenizers::Tokenizer::from_file(&path).map_err(|error| anyhow!("{}: {error}", path.display()))
}

/// BERT's tokenizer, from its list of pieces.
fn of_word_pieces(folder: &Path) -> Result<tokenizers::Tokenizer> {
    let settings: Value = if folder.join(SETTINGS).exists() { read_json(&folder.join(SETTINGS))? } else { Value::Null };
    let class = settings["tokenizer_class"].as_str().unwrap_or("BertTokenizer").trim_end_matches("Fast");
    ensure!(
        ["BertTokenizer", "DistilBertTokenizer"].contains(&class) && settings["do_basic_tokenize"] != false,
        "it is not for BERT's plain tokenizer; load the tokenizer in transformers and call `save_pretrained` to write a {DEFINITION}"
    );
    let pieces: Map<String, Value> = read_text(&folder.join(WORD_PIECES))?
        .lines()
        .zip(0..)
        .map(|(piece, id)| (piece.to_owned(), id.into()))
        .collect();
    let special = |role: &str| {
        let (key, usual) = (format!("{role}_token"), format!("[{}]", role.to_uppercase()));
        let piece = settings[&key].as_str().or(settings[&key]["content"].as_str()).unwrap_or(&usual);
        pieces.get(piece).map(|id| json!([piece, id])).with_context(|| format!("it has no {piece}"))
    };
    let added = ["pad", "unk", "cls", "sep", "mask"].into_iter().filter_map(|role| special(role).ok()).map(|token| {
        json!({"content": token[0], "id": token[1], "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
    });
    let definition = json!({
        "added_tokens": Vec::from_iter(added),
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": settings["tokenize_chinese_chars"] != false,
            "strip_accents": settings["strip_accents"], "lowercase": settings["do_lower_case"] != false,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": special("sep")?, "cls": special("cls")?},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {"type": "WordPiece", "unk_token": special("unk")?[0], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100, "vocab": pieces},
    });
    definition.to_string().parse().map_err(|error| anyhow!("{error}"))
}
