//! What an architecture calls to declare its layers. Layers go by their names in transformers' task models.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use rand::RngExt;
use rand_distr::StandardNormal;
use tch::Tensor;

use super::Footprint;
use super::adapter::{Adapter, Lora, is_named_by};
use super::layers::{Linear, LowRank, Norm, Orientation, Table};
use super::settings::ModelSettings;
use super::stored::Stored;
use crate::compute::{Dropout, Layout, Param, Purpose, Seed, Spec};
use crate::data::Name;
use crate::settings::{Fraction, unknown};

/// A pass keeps about this many values for each that enters a linear layer or a convolution.
const KEPT_PER_INPUT: usize = 3;

/// Where a parameter's first value comes from.
#[derive(Clone)]
pub enum Origin {
    Stored(String),
    Normal {
        deviation: f64,
    },
    /// PyTorch's default for a layer: uniform within one over the root of its inputs.
    Uniform {
        inputs: i64,
    },
    Zeros,
}

impl Origin {
    pub fn value(&self, param: Param, spec: &Spec, stored: &Stored, seed: Seed) -> Result<Tensor> {
        let mut random = seed.stream(Purpose::Initialisation, [param.index(), 0]);
        let mut draw: Box<dyn FnMut() -> f64> = match *self {
            Self::Stored(ref name) => return stored.read(name),
            Self::Normal { deviation } => Box::new(move || deviation * random.sample::<f64, _>(StandardNormal)),
            Self::Uniform { inputs } => Box::new(move || random.random_range(-1.0..1.0) / (inputs as f64).sqrt()),
            Self::Zeros => Box::new(|| 0.0),
        };
        let values: Vec<f32> = (0..spec.values()).map(|_| draw() as f32).collect();
        Ok(Tensor::from_slice(&values).view(&spec.shape[..]))
    }
}

/// What the declarations add up to.
#[derive(Default)]
pub struct Built {
    pub layout: Layout,
    pub origins: Vec<Origin>,
    /// The parameters that would train but for `model.frozen`, and so belong in an export.
    pub held_still: Vec<Param>,
    pub footprint: Footprint,
    pub has_dropout: bool,
    /// The modules that train whole beside an adapter.
    pub new_modules: BTreeSet<String>,
    pub has_transposed_lora: bool,
}

pub struct Builder<'a> {
    stored: &'a Stored,
    lora: Option<&'a Lora>,
    dropout: Option<Fraction>,
    frozen: &'a [Name],
    /// Whether the stored head is for the same classes.
    keeps_head: bool,
    dropouts: usize,
    adaptable: Vec<String>,
    built: Built,
}

impl<'a> Builder<'a> {
    pub fn new(settings: &'a ModelSettings, stored: &'a Stored, keeps_head: bool) -> Self {
        let lora = settings.adapter.as_ref().map(|Adapter::Lora(lora)| lora);
        Self {
            stored,
            lora,
            dropout: settings.dropout,
            frozen: &settings.frozen,
            keeps_head,
            dropouts: 0,
            adaptable: Vec::new(),
            built: Built::default(),
        }
    }

    pub fn finish(self) -> Result<Built> {
        for target in self.lora.iter().flat_map(|lora| &lora.targets) {
            if !self.adaptable.iter().any(|layer| is_named_by(layer, target)) {
                let ends: BTreeSet<&str> = self.adaptable.iter().filter_map(|layer| layer.rsplit('.').next()).collect();
                bail!("`model.adapter.targets`: {}", unknown("linear layer", target, &Vec::from_iter(ends)));
            }
        }
        let names = || self.built.layout.iter().map(|(_, spec)| &*spec.name);
        if let Some(Name(part)) = self.frozen.iter().find(|Name(part)| !names().any(|name| holds(name, part))) {
            let parts: BTreeSet<&str> = names().flat_map(|name| name.split('.')).collect();
            let example = names().nth(names().count() / 2).unwrap_or_default();
            bail!(
                "`model.frozen`: {}; a parameter is named like {example}",
                unknown("layer", part, &Vec::from_iter(parts))
            );
        }
        ensure!(self.built.layout.trainable_values() > 0, "`model.frozen` leaves nothing to train");
        Ok(self.built)
    }

    /// A parameter that starts at random, and trains beside an adapter too.
    pub fn drawn(&mut self, name: String, shape: &[i64], origin: Origin) -> Param {
        self.declare(name, shape, origin, true)
    }

    /// A parameter that the checkpoint must have. It trains unless there is an adapter.
    pub fn pretrained(&mut self, name: String, shape: &[i64]) -> Result<Param> {
        let Some((stored_name, stored_shape)) = self.stored.find(&name) else {
            bail!("the model's weights lack `{name}`; they do not match its config.json");
        };
        ensure!(
            stored_shape == shape,
            "the model's `{stored_name}` is {stored_shape:?}, but its config.json gives {shape:?}"
        );
        Ok(self.declare(name, shape, Origin::Stored(stored_name.to_owned()), self.lora.is_none()))
    }

    pub fn table(&mut self, name: &str, rows: i64, width: i64) -> Result<Table> {
        self.pretrained(format!("{name}.weight"), &[rows, width]).map(Table)
    }

    /// Says that no layer but the embedding reads the token table.
    pub fn only_looked_up(&mut self, table: Table) {
        self.built.layout.mark_lookup(table.0);
    }

    pub fn layer_norm(&mut self, name: &str, width: i64, epsilon: f64) -> Result<Norm> {
        let weight = self.pretrained(format!("{name}.weight"), &[width])?;
        Ok(Norm { weight, bias: Some(self.pretrained(format!("{name}.bias"), &[width])?), epsilon })
    }

    pub fn rms_norm(&mut self, name: &str, width: i64, epsilon: f64) -> Result<Norm> {
        Ok(Norm { weight: self.pretrained(format!("{name}.weight"), &[width])?, bias: None, epsilon })
    }

    pub fn linear(&mut self, name: &str, size: Size) -> Result<Linear> {
        let weight = self.pretrained(format!("{name}.weight"), &size.shape())?;
        let bias = size.bias.then(|| self.pretrained(format!("{name}.bias"), &[size.outputs])).transpose()?;
        Ok(self.adapted(name, size, weight, bias))
    }

    /// A linear layer whose weight is a token table.
    pub fn tied(&mut self, name: &str, size: Size, table: Table) -> Linear {
        self.adapted(name, size, table.0, None)
    }

    /// A layer that some checkpoints lack, and that is then new.
    pub fn optional_linear(&mut self, name: &str, size: Size, deviation: f64) -> Result<Linear> {
        if self.stored.find(&format!("{name}.weight")).is_some() {
            return self.linear(name, size);
        }
        self.built.new_modules.insert(name.to_owned());
        Ok(self.new_linear(name, size, [Origin::Normal { deviation }, Origin::Zeros]))
    }

    /// A layer of a classifier. It always trains, from the stored one if that was for the same classes.
    pub fn head_linear(&mut self, name: &str, size: Size, deviation: f64) -> Linear {
        let origin = |part: &str, shape: &[i64], otherwise| match self.stored.find(&format!("{name}.{part}")) {
            Some((stored, stored_shape)) if self.keeps_head && stored_shape == shape => {
                Origin::Stored(stored.to_owned())
            }
            _ => otherwise,
        };
        let origins = [
            origin("weight", &size.shape(), Origin::Normal { deviation }),
            origin("bias", &[size.outputs], Origin::Zeros),
        ];
        self.built.new_modules.extend(name.split('.').next().map(String::from));
        self.new_linear(name, size, origins)
    }

    /// `origins` are the weight's and the bias's.
    pub fn new_linear(&mut self, name: &str, size: Size, [weight, bias]: [Origin; 2]) -> Linear {
        self.reads(size.inputs);
        let weight = self.drawn(format!("{name}.weight"), &size.shape(), weight);
        let bias = size.bias.then(|| self.drawn(format!("{name}.bias"), &[size.outputs], bias));
        Linear { weight, bias, orientation: size.orientation, low_rank: None }
    }

    /// `None` if the rate is zero.
    pub fn dropout(&mut self, rate: Fraction) -> Option<Dropout> {
        let Fraction(rate) = self.dropout.unwrap_or(rate);
        self.dropouts += 1;
        self.built.has_dropout |= rate > 0.0;
        (rate > 0.0).then(|| Dropout::new(rate, self.dropouts))
    }

    /// With dropout, attention keeps each head's weights for each pair of tokens, and not only its output.
    pub fn attention_dropout(&mut self, rate: Fraction, heads: i64) -> Option<Dropout> {
        let dropout = self.dropout(rate)?;
        self.built.footprint.per_pair_of_rows += KEPT_PER_INPUT * heads as usize;
        Some(dropout)
    }

    /// Counts a layer's input for one row towards the footprint.
    pub fn reads(&mut self, values: i64) {
        self.built.footprint.per_row += KEPT_PER_INPUT * values as usize;
    }

    fn adapted(&mut self, name: &str, size: Size, weight: Param, bias: Option<Param>) -> Linear {
        self.reads(size.inputs);
        self.adaptable.push(name.to_owned());
        let lora = self.lora.filter(|lora| lora.targets.iter().any(|target| is_named_by(name, target)));
        let low_rank = lora.map(|lora| {
            let rank = lora.rank.get() as i64;
            self.built.has_transposed_lora |= size.orientation == Orientation::InputsFirst;
            LowRank {
                down: self.drawn(
                    format!("{name}.lora_A.weight"),
                    &[rank, size.inputs],
                    Origin::Uniform { inputs: size.inputs },
                ),
                up: self.drawn(format!("{name}.lora_B.weight"), &[size.outputs, rank], Origin::Zeros),
                scale: lora.scale(),
            }
        });
        Linear { weight, bias, orientation: size.orientation, low_rank }
    }

    fn declare(&mut self, name: String, shape: &[i64], origin: Origin, trainable: bool) -> Param {
        self.built.origins.push(origin);
        let is_held_still = trainable && self.frozen.iter().any(|Name(part)| holds(&name, part));
        let param =
            self.built.layout.declare(Spec { name, shape: shape.to_vec(), trainable: trainable && !is_held_still });
        self.built.held_still.extend(is_held_still.then_some(param));
        param
    }
}

/// Whether `part` is one or more whole dotted parts of the name, so that `layer.1` is not in `layer.10`.
fn holds(name: &str, part: &str) -> bool {
    format!(".{name}.").contains(&format!(".{part}."))
}

/// The form of a linear layer.
#[derive(Clone, Copy)]
pub struct Size {
    pub inputs: i64,
    pub outputs: i64,
    bias: bool,
    orientation: Orientation,
}

impl Size {
    /// With a bias, and stored as `[outputs, inputs]`.
    pub fn new(inputs: i64, outputs: i64) -> Self {
        Self { inputs, outputs, bias: true, orientation: Orientation::OutputsFirst }
    }

    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    pub fn transposed(self) -> Self {
        Self { orientation: Orientation::InputsFirst, ..self }
    }

    fn shape(self) -> [i64; 2] {
        match self.orientation {
            Orientation::OutputsFirst => [self.outputs, self.inputs],
            Orientation::InputsFirst => [self.inputs, self.outputs],
        }
    }
}
