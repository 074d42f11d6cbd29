//! One file for each family of models, and the lists that name them.

mod bert;
pub mod char_lstm;
mod convolutional;
mod distilbert;
mod gpt2;
mod llama;
mod opt;
pub mod pangu;
pub mod resnet;
pub mod scripted;
mod small;
pub mod yolo;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::builder::{Builder, Size};
use super::layers::{ChosenOutputs, Table};
use super::pass::Stages;
use super::{Geometry, Head};
use crate::settings::{self, Fraction};

pub const PRETRAINED: &[Architecture] = &[
    bert::BERT,
    distilbert::DISTILBERT,
    bert::ROBERTA,
    bert::XLM_ROBERTA,
    gpt2::GPT2,
    llama::LLAMA,
    llama::MISTRAL,
    llama::QWEN2,
    opt::OPT,
    pangu::PANGU,
    scripted::TORCHSCRIPT,
];

/// Models that start from random weights.
pub const BUILT_IN: &[(&str, BuiltIn)] = &[
    ("mlp", BuiltIn::Images(small::mlp)),
    ("cnn", BuiltIn::Images(small::cnn)),
    ("cnn_mnist", BuiltIn::Images(small::cnn_mnist)),
    ("cnn_fashion", BuiltIn::Images(small::cnn_fashion)),
    ("lenet", BuiltIn::Images(small::lenet)),
    ("resnet18", BuiltIn::Images(resnet::built_in::<18>)),
    ("resnet34", BuiltIn::Images(resnet::built_in::<34>)),
    ("resnet50", BuiltIn::Images(resnet::built_in::<50>)),
    ("resnet20", BuiltIn::Images(resnet::built_in::<20>)),
    ("resnet56", BuiltIn::Images(resnet::built_in::<56>)),
    (yolo::NAME, BuiltIn::Detector(yolo::build)),
    ("char_lstm", BuiltIn::Characters(char_lstm::build)),
];

pub const NO_DECODER: &str =
    "`model.name`: an encoder cannot predict the next token; use a decoder such as GPT-2 or Llama";

pub const NO_DETECTOR: &str = "`model.name`: detection needs yolov5, or the model of an earlier run of it";

/// Each takes the number of outputs.
#[derive(Clone, Copy)]
pub enum BuiltIn {
    /// It also takes the images' shape.
    Images(fn(&mut Builder, [i64; 3], i64) -> Result<Network>),
    Detector(fn(&mut Builder, [i64; 3], i64) -> Result<Network>),
    Characters(fn(&mut Builder, i64) -> Result<Network>),
}

type Config = Map<String, Value>;

/// A `model_type` of transformers.
pub struct Architecture {
    pub model_type: &'static str,
    /// How transformers' class names start.
    pub class: &'static str,
    pub usual_lora_targets: &'static [&'static str],
    /// The last ends the feed-forward part.
    pub usual_ia3_targets: &'static [&'static str],
    /// Whether transformers' model takes the keys that prefix tuning gives it.
    pub takes_prefix: bool,
    /// Keys of `config.json` that change nothing here, separated by spaces.
    pub inert_keys: &'static str,
    /// A JSON object of keys, each with the only value that is implemented.
    pub fixed_keys: &'static str,
    /// Reads the other keys, and refuses any that it does not know.
    pub read: fn(Config) -> Result<Box<dyn Blueprint>>,
}

/// A model's `config.json`, understood.
pub trait Blueprint {
    fn geometry(&self) -> Geometry;
    fn build(&self, builder: &mut Builder, head: &Head) -> Result<Network>;
}

pub struct Network {
    pub body: Stages,
    pub head: Stages,
}

pub fn built_in(name: &str) -> Option<BuiltIn> {
    BUILT_IN.iter().find_map(|&(known, built_in)| (known == name).then_some(built_in))
}

/// A size in `config.json`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "u32")]
struct Count(i64);

impl TryFrom<u32> for Count {
    type Error = &'static str;

    fn try_from(count: u32) -> Result<Self, Self::Error> {
        if count > 0 { Ok(Self(count.into())) } else { Err("expected a size above 0") }
    }
}

/// Reads `config` over `defaults`, a JSON object of the values that transformers gives to keys left out.
fn with_defaults<T: DeserializeOwned>(config: Config, defaults: &str) -> Result<T> {
    let mut all: Config = serde_json::from_str(defaults)?;
    all.extend(config);
    settings::parse(all.into())
}

fn head_width(Count(width): Count, Count(heads): Count) -> Result<i64> {
    ensure!(width % heads == 0, "the model's width of {width} cannot be divided among {heads} heads");
    Ok(width / heads)
}

/// What follows a decoder's last norm.
struct DecoderHead {
    tokens: Table,
    width: i64,
    vocabulary: i64,
    is_tied: bool,
    /// The name of the layer that scores single tokens, if transformers has such a model.
    token_layer: Option<&'static str>,
    token_dropout: Option<Fraction>,
    deviation: f64,
}

impl DecoderHead {
    fn build(self, builder: &mut Builder, head: &Head) -> Result<Stages> {
        let to_classes = Size::new(self.width, head.classes().len() as i64);
        let to_vocabulary = Size::new(self.width, self.vocabulary).bias(false);
        let mut output_layer = || builder.output_layer("lm_head", to_vocabulary, self.is_tied.then_some(self.tokens));
        let stages: Stages = match head {
            Head::NextToken => vec![Box::new(output_layer()?)],
            Head::Words { tokens, .. } => {
                vec![Box::new(ChosenOutputs(output_layer()?, tokens.iter().map(|&token| token.into()).collect()))]
            }
            Head::Example(_) => vec![Box::new(builder.head_linear("score", to_classes.bias(false), self.deviation))],
            Head::Boxes(_) => anyhow::bail!(NO_DETECTOR),
            Head::Token(_) => {
                let layer =
                    self.token_layer.context("`model.name`: transformers has no tagger of this architecture")?;
                vec![
                    Box::new(builder.dropout(self.token_dropout.unwrap_or(Fraction(0.1)))),
                    Box::new(builder.head_linear(layer, to_classes, self.deviation)),
                ]
            }
        };
        if !(self.is_tied && matches!(head, Head::NextToken)) {
            builder.only_looked_up(self.tokens);
        }
        Ok(stages)
    }
}
