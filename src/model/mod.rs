//! Layers, architectures, adapters, loading and export. Knows nothing of ranks or rounds.
//!
//! A model is a list of stages that holds no weights: each layer asks a [`Weights`] source for its own. Activations are
//! `[clients, rows, ...]`, where a row is a token or an image, so one pass serves a whole group of clients.

mod adapter;
mod architectures;
mod builder;
mod chat;
mod export;
mod frozen;
mod generation;
mod hub;
mod layers;
mod origin;
mod packing;
mod pass;
mod pretrained;
mod settings;
mod source;
mod spread;
mod stored;
mod tokenizer;
mod trace;
mod words;

use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

pub use self::adapter::{Adapter, Ia3, Lora, Virtual};
use self::architectures::resnet::Published;
use self::architectures::scripted::Scripted;
pub use self::architectures::yolo::{LEVELS, Level};
use self::architectures::{BuiltIn, Network};
pub use self::architectures::{NO_DECODER, NO_DETECTOR};
use self::builder::{Builder, Built};
pub use self::chat::ChatTemplate;
pub use self::export::SHARD_BYTES;
pub use self::generation::{Continuation, GenerationSettings, Generator, Prompt};
use self::origin::Origin;
pub use self::packing::{Geometry, Packing, Sequence};
use self::pass::Stages;
pub use self::pass::{Pass, Stage, Training};
pub use self::pretrained::Pretrained;
pub use self::settings::ModelSettings;
pub use self::source::{Source, Start};
pub use self::spread::Spread;
use self::stored::Stored;
pub use self::tokenizer::Tokenizer;
pub use self::trace::{Placed, Trace};
#[cfg(doc)]
use crate::compute::Weights;
use crate::compute::{Layout, Param, Precision, Seed};
use crate::data::Framing;

/// What a model outputs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Head {
    /// Scores of the named classes for a whole text or image.
    Example(Vec<String>),
    /// Scores of the named classes for single tokens.
    Token(Vec<String>),
    /// For each anchor of the [`LEVELS`]: a box, whether it holds an object, and scores of the named classes.
    Boxes(Vec<String>),
    /// Scores of the vocabulary for the token that follows.
    NextToken,
    /// Those of some tokens alone, one for each of the named classes.
    Words { classes: Vec<String>, tokens: Vec<u32> },
}

impl Head {
    /// One of the same size that says nothing of the data.
    pub fn blank(&self) -> Self {
        let classes = vec![String::new(); self.classes().len()];
        match self {
            Self::Example(_) => Self::Example(classes),
            Self::Token(_) => Self::Token(classes),
            Self::Boxes(_) => Self::Boxes(classes),
            Self::NextToken | Self::Words { .. } => Self::NextToken,
        }
    }

    pub fn classes(&self) -> &[String] {
        match self {
            Self::Example(classes) | Self::Token(classes) | Self::Boxes(classes) | Self::Words { classes, .. } => {
                classes
            }
            Self::NextToken => &[],
        }
    }
}

/// The images that a model reads. Each channel's bytes are shifted by its mean and divided by its deviation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ImageFormat {
    /// Channels, height and width.
    pub shape: [usize; 3],
    pub mean: Vec<f32>,
    pub deviation: Vec<f32>,
    /// Present if the values are not bytes but numbers, from these columns of a table.
    #[serde(default)]
    pub columns: Option<Vec<String>>,
    /// Present if images are scaled to the shape.
    #[serde(default)]
    pub framing: Option<Framing>,
}

impl ImageFormat {
    /// Takes a fixed scale. The data's own would go into the model without noise.
    pub fn forget_the_data(&mut self) {
        let (mean, deviation) = if self.columns.is_some() { (0.0, 1.0) } else { (127.5, 64.0) };
        self.mean.fill(mean);
        self.deviation.fill(deviation);
    }
}

/// A rough count of the values that a training pass keeps for its backward pass.
#[derive(Clone, Copy, Default)]
pub struct Footprint {
    per_row: usize,
    per_pair_of_rows: usize,
}

impl Footprint {
    /// For one sequence of this many tokens, or for one image.
    pub fn of(self, rows: usize) -> usize {
        rows * (self.per_row + rows * self.per_pair_of_rows)
    }
}

pub struct Model {
    pub layout: Layout,
    /// From the input to features at the positions that the loss reads.
    pub body: Stages,
    /// The stages of the body that are a transformer's blocks.
    pub blocks: Range<usize>,
    /// From those features to scores. Rows do not interact here, so they can be taken in pieces.
    pub head: Stages,
    /// The number of scores for each position.
    pub outputs: usize,
    pub precision: Precision,
    pub footprint: Footprint,
    /// Present for a model of text.
    pub geometry: Option<Geometry>,
    pub seed: Seed,
    /// The layout of turns that an export names.
    pub template: Option<String>,
    settings: ModelSettings,
    built: Built,
    stored: Stored,
    script: Option<Rc<Scripted>>,
    /// One of these two is present, and for a TorchScript module of text both are.
    pretrained: Option<Pretrained>,
    built_in: Option<String>,
    published: Option<Published>,
    head_kind: Head,
    images: Option<ImageFormat>,
    /// For each parameter, whether another party has it.
    is_foreign: Vec<bool>,
}

impl Model {
    /// Lays the model out and checks it against its files, but loads no weights.
    pub fn new(
        settings: &ModelSettings,
        source: &Source,
        head: Head,
        images: Option<&ImageFormat>,
        seed: Seed,
    ) -> Result<Self> {
        let (start, stored) = (source.start(settings)?, source.stored()?);
        let geometry = start
            .geometry()
            .map(|geometry| Geometry { reads_first: !geometry.causal && matches!(head, Head::Example(_)), ..geometry });
        let outputs = match (&head, &geometry) {
            (Head::NextToken, Some(geometry)) => geometry.vocabulary,
            _ => head.classes().len(),
        };
        ensure!(outputs > 0, "the model has nothing to predict");
        let mut builder = Builder::new(settings, &stored, start.classes == head.classes());
        let script =
            source.script().map(|path| Scripted::open(&path, &mut builder, images, &head, outputs)).transpose()?;
        let network = match (&start.pretrained, start.built_in.as_deref().and_then(architectures::built_in), images) {
            _ if let Some(script) = &script => Network { body: vec![Box::new(script.clone())], head: Vec::new() },
            (Some(model), ..) => model.blueprint.build(&mut builder, &head)?,
            (.., Some(images)) if let Some(published) = &start.published => {
                published.resnet.build(&mut builder, images.shape.map(|size| size as i64), outputs as i64)?
            }
            (_, Some(BuiltIn::Detector(_)), _) if !matches!(head, Head::Boxes(_)) => {
                anyhow::bail!("`model.name`: {} is for `task: detection`", settings.name)
            }
            (_, Some(BuiltIn::Images(build) | BuiltIn::Detector(build)), Some(images)) => {
                build(&mut builder, images.shape.map(|size| size as i64), outputs as i64)?
            }
            (_, Some(BuiltIn::Characters(build)), None) => build(&mut builder, outputs as i64)?,
            _ => anyhow::bail!("`model.name`: {} does not read what this task gives", settings.name),
        };
        let (built, Start { pretrained, built_in, published, template, .. }) = (builder.finish()?, start);
        Ok(Self {
            is_foreign: vec![false; built.origins.len()],
            layout: built.layout.clone(),
            body: network.body,
            blocks: 1..1 + built.blocks.len(),
            head: network.head,
            outputs,
            precision: settings.precision,
            footprint: built.footprint,
            geometry: geometry
                .map(|geometry| Geometry { lends: geometry.causal && !built.blocks.is_empty(), ..geometry }),
            seed,
            template,
            settings: settings.clone(),
            built,
            stored,
            script,
            pretrained,
            built_in,
            published,
            head_kind: head,
            images: images.cloned(),
        })
    }

    /// One party's share: the blocks that `holds` names and, if it names `None`, all that is no block. Nothing else is
    /// loaded or trained.
    pub fn part(mut self, holds: impl Fn(Option<usize>) -> bool) -> Self {
        self.is_foreign = self.layout.iter().map(|(param, _)| !holds(self.block_of(param))).collect();
        self.layout = self.layout.only(|param| !self.is_foreign[param.index()]);
        if let Some(geometry) = &mut self.geometry {
            // Without the head, every position is read, a prompt's too.
            geometry.reads_first |= !holds(None);
            // The lengths that a follower is sent would tell it which texts start alike.
            geometry.lends = false;
        }
        self
    }

    /// How many of the last blocks belong to the head.
    pub fn blocks_of_head(&self) -> usize {
        self.built.blocks_of_head
    }

    /// The trainable values that training starts from, as one flat buffer on the CPU.
    pub fn starting_values(&self) -> Result<Tensor> {
        self.first_values(&self.layout)
    }

    pub fn starting_statistics(&self) -> Result<Tensor> {
        self.first_values(&self.layout.statistics())
    }

    /// The most clients that can train in one pass.
    pub fn largest_group(&self) -> usize {
        if self.script.is_some() { 1 } else { usize::MAX }
    }

    fn first_values(&self, layout: &Layout) -> Result<Tensor> {
        let flat = Tensor::empty([layout.trainable_values()], (Kind::Float, Device::Cpu));
        for (view, (param, _)) in layout.views(&flat.unsqueeze(0), None).into_iter().zip(layout.iter()) {
            match (view, &self.built.origins[param.index()]) {
                // A whole copy of a large table would stay with the allocator.
                (Some(view), Origin::Stored(name)) => {
                    for (mut run, start) in
                        view.view(-1).split(stored::RUN as i64, 0).into_iter().zip((0..).step_by(stored::RUN))
                    {
                        run.copy_(&self.stored.read(name, start..start + run.numel())?);
                    }
                }
                (Some(view), _) => view.get(0).copy_(&self.first_value(param)?),
                (None, _) => {}
            }
        }
        Ok(flat)
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::load(self.pretrained.as_ref().context("only a pretrained transformer generates text")?)
    }

    pub fn has_dropout(&self) -> bool {
        self.built.has_dropout
    }

    /// Whether a training pass keeps only each stage's input.
    pub fn forgets_activations(&self) -> bool {
        self.settings.checkpointing
    }

    /// Whether a language model's head has anything that trains.
    pub fn trains_output(&self) -> bool {
        self.built.trains_output
    }

    /// The tokens whose rows of the token table the head reads.
    pub fn words(&self) -> &[u32] {
        if let Head::Words { tokens, .. } = &self.head_kind { tokens } else { &[] }
    }

    /// The bytes that a training pass keeps of one sequence of this many tokens, or of one image.
    pub fn activation_bytes(&self, rows: usize) -> usize {
        let (all, stages) =
            (self.footprint.of(rows) * self.precision.kind().elt_size_in_bytes(), self.blocks.len().max(1));
        // A block's input is about a twentieth of what it keeps, and its backward pass needs as much again.
        if self.forgets_activations() { all.min(2 * all / stages + all / 20) } else { all }
    }

    fn cache_bytes_a_token(&self) -> usize {
        2 * self.blocks.len() * self.built.key_width as usize * self.precision.kind().elt_size_in_bytes()
    }

    pub fn block_of(&self, param: Param) -> Option<usize> {
        self.built.blocks.iter().position(|block| block.contains(&param.index()))
    }

    /// In the precision that it is stored in.
    fn first_value(&self, param: Param) -> Result<Tensor> {
        self.built.origins[param.index()].value(param, self.layout.spec(param), &self.stored, self.seed)
    }
}
