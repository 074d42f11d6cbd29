//! Layers, architectures, adapters, loading and export. Knows nothing of ranks or rounds.
//!
//! A model is a list of stages that holds no weights: each layer asks a [`Weights`] source for its own. Activations are
//! `[clients, rows, ...]`, where a row is a token or an image, so one pass serves a whole group of clients.

mod adapter;
mod architectures;
mod builder;
mod export;
mod hub;
mod layers;
mod packing;
mod pass;
mod pretrained;
mod settings;
mod stored;
mod tokenizer;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

pub use adapter::{Adapter, Lora};
pub use packing::{Geometry, Packing, Sequence};
pub use pass::{Pass, Stage};
pub use pretrained::Pretrained;
pub use settings::{ModelSettings, Source};
pub use tokenizer::Tokenizer;

use self::builder::{Builder, Origin};
use self::pass::Stages;
use self::stored::Stored;
#[cfg(doc)]
use crate::compute::Weights;
use crate::compute::{Frozen, Layout, Param, Seed};

/// What a model outputs.
#[derive(Clone, Debug)]
pub enum Head {
    /// Scores of the named classes for a whole text or image.
    Example(Vec<String>),
    /// Scores of the named classes for single tokens.
    Token(Vec<String>),
    /// Scores of the vocabulary for the token that follows.
    NextToken,
}

impl Head {
    pub fn classes(&self) -> &[String] {
        match self {
            Self::Example(classes) | Self::Token(classes) => classes,
            Self::NextToken => &[],
        }
    }
}

/// The images that a model reads. Each channel's bytes are shifted by its mean and divided by its deviation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImageFormat {
    /// Channels, height and width.
    pub shape: [usize; 3],
    pub mean: Vec<f32>,
    pub deviation: Vec<f32>,
}

impl ImageFormat {
    /// Takes a fixed scale. The data's own would go into the model without noise.
    pub fn forget_the_data(&mut self) {
        self.mean.fill(127.5);
        self.deviation.fill(64.0);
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
    /// From those features to scores. Rows do not interact here, so they can be taken in pieces.
    pub head: Stages,
    /// The number of scores for each position.
    pub outputs: usize,
    pub footprint: Footprint,
    pub has_dropout: bool,
    /// Present for a model of text.
    pub geometry: Option<Geometry>,
    origins: Vec<Origin>,
    stored: Stored,
    seed: Seed,
    description: export::Description,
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
        let pretrained = source.pretrained()?;
        let stored = pretrained.as_ref().map_or_else(|| Ok(Stored::default()), |model| Stored::open(&model.folder))?;
        let keeps_head = pretrained.as_ref().is_some_and(|model| model.classes() == head.classes());
        let mut builder = Builder::new(settings, &stored, keeps_head);
        let network = match (&pretrained, images) {
            (Some(model), _) => model.blueprint.build(&mut builder, &head)?,
            (None, Some(images)) => {
                architectures::built_in(&settings.name, &mut builder, images.shape, head.classes().len())?
            }
            (None, None) => anyhow::bail!("`model.name`: {} reads images, and this task gives text", settings.name),
        };
        let built = builder.finish()?;
        let geometry = pretrained.as_ref().map(|model| model.blueprint.geometry());
        let outputs = match (&head, &geometry) {
            (Head::NextToken, Some(geometry)) => geometry.vocabulary,
            _ => head.classes().len(),
        };
        ensure!(outputs > 0, "the model has nothing to predict");
        Ok(Self {
            layout: built.layout,
            body: network.body,
            head: network.head,
            outputs,
            footprint: built.footprint,
            has_dropout: built.has_dropout,
            geometry,
            origins: built.origins,
            stored,
            seed,
            description: export::Description {
                settings: settings.clone(),
                pretrained,
                head,
                images: images.cloned(),
                held_still: built.held_still,
                new_modules: built.new_modules,
                has_transposed_lora: built.has_transposed_lora,
            },
        })
    }

    /// The trainable values that training starts from, as one flat buffer on the CPU.
    pub fn starting_values(&self) -> Result<Tensor> {
        let flat = Tensor::empty([self.layout.trainable_values()], (Kind::Float, Device::Cpu));
        for (view, (param, _)) in self.layout.views(&flat.unsqueeze(0), None).into_iter().zip(self.layout.iter()) {
            if let Some(view) = view {
                view.get(0).copy_(&self.first_value(param)?);
            }
        }
        Ok(flat)
    }

    pub fn frozen_weights(&self, device: Device) -> Result<Frozen> {
        let load = |param| Ok(self.first_value(param)?.to(device).to_kind(Kind::Float));
        let weights = self.layout.iter().map(|(param, spec)| (!spec.trainable).then(|| load(param)).transpose());
        weights.collect::<Result<_>>().map(Frozen)
    }

    /// In the precision that it is stored in.
    fn first_value(&self, param: Param) -> Result<Tensor> {
        self.origins[param.index()].value(param, self.layout.spec(param), &self.stored, self.seed)
    }
}
