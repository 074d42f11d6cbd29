//! The `data` part of an experiment.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::augmentation::Augmentation;
use super::formats::Format;
use crate::settings::parse_percentage;
use crate::settings::schema::written_schema;

/// A task fills in the fields that it inferred, so that the run's `config.yaml` states them.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DataSettings {
    /// A file, a folder, an archive, a pattern or an hf:// address.
    pub train: PathBuf,
    /// The same, or a percentage of `train`. Without a value, the data's own, if it has any.
    pub test: Option<HeldOut>,
    /// As `test`.
    pub validation: Option<HeldOut>,
    /// The column that says which split each row of `train` belongs to, or `none`.
    pub split: Option<Name>,
    /// Keeps at most this many examples of each split, drawn at random.
    pub limit: Option<NonZeroUsize>,
    /// In tokens. Without a value, 512 or the model's limit.
    pub max_length: Option<NonZeroUsize>,

    /// For files whose names do not say.
    pub format: Option<Format>,
    /// Of text files, such as windows-1252. Without a value, UTF-8.
    pub encoding: Option<String>,
    /// The columns' names, for a file with no header.
    pub columns: Option<Vec<Name>>,
    /// Scales every image to this side.
    pub image_size: Option<NonZeroUsize>,
    /// Whether images are decoded as they are needed. Without a value, they are if a split's would take over 1 GiB.
    pub lazy: Option<bool>,

    /// The channels, height and width of the image that a row of numbers stands for.
    pub shape: Option<[usize; 3]>,
    /// The columns of a numeric table that the model is not to read.
    pub ignore: Option<Vec<Name>>,
    /// Random changes to training images.
    pub augment: Option<Vec<Augmentation>>,
    /// The field to classify, tag or model, or a pair of fields.
    pub text: Option<Texts>,
    /// The field of classes, or the column of tags.
    pub label: Option<Name>,
    /// The classes, in order.
    pub labels: Option<Vec<Name>>,
    /// The field that the model reads before its reply.
    pub prompt: Option<Name>,
    /// The field that it learns to reply.
    pub response: Option<Name>,
    /// A column of whole conversations.
    pub messages: Option<Name>,
    /// The field of the preferred reply.
    pub chosen: Option<Name>,
    /// The field of the other reply.
    pub rejected: Option<Name>,
    /// The name of a layout of turns, or of a task's built-in prompt.
    pub template: Option<String>,
    /// For a layout of turns: what goes with the prompt.
    pub context: Option<Name>,
    /// For a layout of turns: the system's turn.
    pub system: Option<Name>,
    /// The word that stands for each class, in order.
    pub label_words: Option<Map<String, Value>>,
    /// What the partition goes by, which is therefore no input.
    #[serde(skip)]
    pub partition_column: Option<Name>,
    /// FedNLP's file of partitions and the name of one, which also decides the test rows.
    #[serde(skip)]
    pub fednlp_partition: Option<(PathBuf, String)>,
}

impl DataSettings {
    /// `image_size`, if it is within the limit.
    pub fn image_side(&self) -> anyhow::Result<Option<usize>> {
        const LONGEST_SIDE: usize = 4096;
        let side = self.image_size.map(usize::from);
        anyhow::ensure!(side <= Some(LONGEST_SIDE), "`data.image_size` is over the limit of {LONGEST_SIDE}");
        Ok(side)
    }

    /// Fails if a key that only some tasks read is set, and is not among those that the `reader` does read.
    pub fn allow_only(&self, keys: &[&str], reader: &str) -> anyhow::Result<()> {
        let given = [
            ("augment", self.augment.is_some()),
            ("image_size", self.image_size.is_some()),
            ("lazy", self.lazy.is_some()),
            ("shape", self.shape.is_some()),
            ("ignore", self.ignore.is_some()),
            ("text", self.text.is_some()),
            ("label", self.label.is_some()),
            ("labels", self.labels.is_some()),
            ("prompt", self.prompt.is_some()),
            ("response", self.response.is_some()),
            ("messages", self.messages.is_some()),
            ("chosen", self.chosen.is_some()),
            ("rejected", self.rejected.is_some()),
            ("template", self.template.is_some()),
            ("context", self.context.is_some()),
            ("system", self.system.is_some()),
            ("label_words", self.label_words.is_some()),
            ("max_length", self.max_length.is_some()),
        ];
        match given.iter().find(|(key, is_set)| *is_set && !keys.contains(key)) {
            Some((key, _)) => anyhow::bail!("`data.{key}` is not read by {reader}, which reads: {}", keys.join(", ")),
            None => Ok(()),
        }
    }
}

/// Where test or validation examples come from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum HeldOut {
    File(PathBuf),
    Percent(f64),
}

impl HeldOut {
    pub fn file(&self) -> Option<&Path> {
        if let Self::File(path) = self { Some(path) } else { None }
    }
}

impl TryFrom<Value> for HeldOut {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value.as_str().map(|text| (text, parse_percentage(text))) {
            Some((_, Some(percent))) if percent > 0.0 && percent < 100.0 => Ok(Self::Percent(percent)),
            Some((path, None)) => Ok(Self::File(path.into())),
            _ => Err(format!("found {value}, expected a file, or a percentage of `train` such as 10%")),
        }
    }
}

impl From<HeldOut> for Value {
    fn from(held_out: HeldOut) -> Self {
        match held_out {
            HeldOut::File(path) => path.to_string_lossy().into(),
            HeldOut::Percent(percent) => format!("{percent}%").into(),
        }
    }
}

/// Text that YAML may have read as a number or a truth value: a column's or class's name, or a template.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Name(pub String);

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl TryFrom<Value> for Name {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::String(text) => Ok(Self(text)),
            Value::Number(_) | Value::Bool(_) => Ok(Self(value.to_string())),
            Value::Object(_) => Err("text that starts with a {placeholder} needs quotes around it"),
            _ => Err("expected a name or text"),
        }
    }
}

/// One field, or a pair of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub struct Texts(pub Vec<Name>);

impl TryFrom<Value> for Texts {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let items = match value {
            Value::Array(items) if (1..=2).contains(&items.len()) => items,
            Value::Array(_) => return Err("expected one field or a pair; join more in text such as \"{a} {b} {c}\""),
            single => vec![single],
        };
        items.into_iter().map(Name::try_from).collect::<Result<_, _>>().map(Self)
    }
}

impl From<Texts> for Value {
    fn from(Texts(names): Texts) -> Self {
        match &names[..] {
            [Name(single)] => single.as_str().into(),
            _ => names.into_iter().map(|name| name.0).collect(),
        }
    }
}

written_schema!(HeldOut, {"title": "a path or a percentage", "type": "string"});
written_schema!(Name, {"title": "text", "type": ["string", "number", "boolean"]});
written_schema!(Texts, {"title": "text, or a list of two", "type": ["string", "number", "array"], "minItems": 1, "maxItems": 2});
