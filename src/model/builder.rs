//! What an architecture calls to declare its layers. Layers go by their names in transformers' task models.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::Footprint;
use super::adapter::{Adapted, Adapter};
use super::layers::{Block, Embedding, Linear, Norm, Orientation, Projections, Site, Table};
use super::origin::Origin;
use super::packing::Queries;
use super::pass::Stages;
use super::settings::ModelSettings;
use super::stored::Stored;
use crate::compute::{Dropout, Layout, Param, Spec};
use crate::data::Name;
use crate::settings::{Fraction, unknown};

/// A pass keeps about this many values for each that enters a linear layer or a convolution.
const KEPT_PER_INPUT: usize = 3;
/// What an adapter for another task may hold, and this one has no use for.
const HEAD_MODULES: [&str; 4] = ["classifier.", "pre_classifier.", "score.", "pooler."];

/// What the declarations add up to.
#[derive(Default)]
pub struct Built {
    pub layout: Layout,
    /// One of each for each parameter.
    pub origins: Vec<Origin>,
    pub roles: Vec<Role>,
    /// The numbers of each block's parameters.
    pub blocks: Vec<Range<usize>>,
    pub blocks_of_head: usize,
    pub key_width: i64,
    pub key_heads: i64,
    /// The parameters that would train but for `model.frozen`, and so belong in an export.
    pub held_still: Vec<Param>,
    pub footprint: Footprint,
    pub has_dropout: bool,
    /// Whether a language model's output layer has anything that trains.
    pub trains_output: bool,
    /// That layer, if its weight is the token table.
    pub tied: Option<(String, Param)>,
    /// The modules that train whole beside an adapter.
    pub new_modules: BTreeSet<String>,
    /// An adapter's own parameters, and the layers that they change.
    pub additions: Vec<Param>,
    pub adapted: Vec<Adapted>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Only ever read by row.
    Table,
    /// A linear layer's weight.
    Matrix,
    Other,
}

pub struct Builder<'a> {
    pub(super) stored: &'a Stored,
    pub(super) adapter: Option<&'a Adapter>,
    pub(super) settings: &'a ModelSettings,
    /// Whether the stored head is for the same classes.
    keeps_head: bool,
    dropouts: usize,
    pub(super) adaptable: Vec<String>,
    pub(super) built: Built,
}

impl<'a> Builder<'a> {
    pub fn new(settings: &'a ModelSettings, stored: &'a Stored, keeps_head: bool) -> Self {
        let (adapter, adaptable, built) = (settings.adapter.as_ref(), Vec::new(), Built::default());
        Self { stored, adapter, settings, keeps_head, dropouts: 0, adaptable, built }
    }

    pub fn finish(self) -> Result<Built> {
        self.check_targets()?;
        let names = || self.built.layout.iter().map(|(_, spec)| &*spec.name);
        if let Some(Name(part)) = self.settings.frozen.iter().find(|Name(part)| !names().any(|name| holds(name, part)))
        {
            let parts: BTreeSet<&str> = names().flat_map(|name| name.split('.')).collect();
            let example = names().nth(names().count() / 2).unwrap_or_default();
            bail!(
                "`model.frozen`: {}; a parameter is named like {example}",
                unknown("layer", part, &Vec::from_iter(parts))
            );
        }
        ensure!(
            self.settings.is_final || self.built.layout.trainable_values() > 0,
            "`model.frozen` leaves nothing to train"
        );
        let taken: BTreeSet<&str> = self.built.origins.iter().filter_map(Origin::stored_name).collect();
        taken.iter().try_for_each(|name| self.stored.kind(name).map(drop))?;
        for name in self.stored.overlaid().filter(|name| !taken.contains(name)) {
            ensure!(
                HEAD_MODULES.iter().any(|module| name.contains(module)) || self.is_copy_of_base(name)?,
                "the adapter's `{name}` does not fit the base model; check `model.base`, or merge the two with peft"
            );
        }
        Ok(self.built)
    }

    /// The body of a transformer.
    pub fn stack(
        &mut self,
        mut embedding: Embedding,
        blocks: usize,
        block: impl Fn(&mut Self, usize) -> Result<Block>,
    ) -> Result<Stages> {
        ensure!(blocks > 0, "the model's config.json gives it no layers");
        embedding.prompt = self.prompt(embedding.tokens);
        let mut stages: Stages = vec![Box::new(embedding)];
        for number in 0..blocks {
            let (first, block) = (self.built.origins.len(), block(self, number)?);
            let attention = &block.attention.branch;
            let key_width = match &attention.projections {
                Projections::Separate([_, key, _]) | Projections::ByPosition(_, [_, key, _]) => self.outputs_of(key),
                Projections::Fused(all) => self.outputs_of(all) / 3,
            };
            (self.built.key_width, self.built.key_heads) = (key_width, key_width / attention.head_width);
            let queries = if number + 1 == blocks { Queries::Read } else { Queries::All };
            stages.push(Box::new((block, Site { number, queries, prefix: self.prefix(number, blocks, key_width) })));
            self.built.blocks.push(first..self.built.origins.len());
        }
        Ok(stages)
    }

    /// A parameter that trains beside an adapter too. It starts from the stored one, if there is one of its shape.
    pub fn drawn(&mut self, name: String, shape: &[i64], otherwise: Origin) -> Param {
        let stored = self.stored.find(&name).filter(|(_, stored)| *stored == shape);
        self.declare(name, shape, stored.map_or(otherwise, |(name, _)| Origin::Stored(name.to_owned())), true)
    }

    /// One that a training pass updates itself. It starts from the stored one, if there is one.
    pub fn statistic(&mut self, name: String, shape: &[i64], otherwise: Origin) -> Param {
        let stored = self.stored.find(&name).filter(|(_, stored)| *stored == shape);
        let param =
            self.declare(name, shape, stored.map_or(otherwise, |(name, _)| Origin::Stored(name.to_owned())), false);
        self.built.layout.mark_statistic(param);
        param
    }

    /// A statistic, unless `model.frozen` names it.
    pub fn running(&mut self, name: String, shape: &[i64], otherwise: Origin) -> Param {
        if self.is_frozen(&name) { self.drawn(name, shape, otherwise) } else { self.statistic(name, shape, otherwise) }
    }

    /// One of a head. It starts from the stored one if that was for the same classes.
    pub fn of_head(&mut self, name: String, shape: &[i64], otherwise: Origin) -> Param {
        if self.keeps_head { self.drawn(name, shape, otherwise) } else { self.declare(name, shape, otherwise, true) }
    }

    /// As [`Self::pretrained`], with a first value of its own for a model that has no checkpoint.
    pub fn pretrained_or(&mut self, name: String, shape: &[i64], otherwise: Origin) -> Result<Param> {
        if self.stored.is_empty() {
            Ok(self.declare(name, shape, otherwise, true))
        } else {
            self.pretrained(name, shape, Role::Other)
        }
    }

    /// A parameter that the checkpoint must have, if there is one. It trains unless there is an adapter that did not save it.
    pub fn pretrained(&mut self, name: String, shape: &[i64], role: Role) -> Result<Param> {
        if self.stored.is_empty() {
            let origin = if shape.len() > 1 {
                Origin::Normal { deviation: 0.02 }
            } else {
                Origin::Constant(f64::from(!name.ends_with(".bias")))
            };
            return Ok(self.declare(name, shape, origin, true));
        }
        let Some((stored_name, stored_shape)) = self.stored.find(&name) else {
            bail!("the model's weights lack `{name}`; they do not match its config.json");
        };
        ensure!(
            stored_shape == shape,
            "the model's `{stored_name}` is {stored_shape:?}, but its config.json gives {shape:?}"
        );
        let is_saved = self.stored.is_overlaid(stored_name);
        self.built.new_modules.extend(name.rsplit_once('.').filter(|_| is_saved).map(|(module, _)| module.to_owned()));
        let param =
            self.declare(name, shape, Origin::Stored(stored_name.to_owned()), is_saved || self.adapter.is_none());
        self.built.roles[param.index()] = if is_saved { Role::Other } else { role };
        Ok(param)
    }

    pub fn table(&mut self, name: &str, rows: i64, width: i64) -> Result<Table> {
        let weight = self.pretrained(format!("{name}.weight"), &[rows, width], Role::Table)?;
        Ok(Table { weight, low_rank: self.adapt_table(name, Size::new(rows, width), weight) })
    }

    /// Says that the token table is only read by the ids of the tokens and of the head's words.
    pub fn only_looked_up(&mut self, table: Table) {
        self.built.layout.mark_lookup(table.weight);
    }

    pub fn layer_norm(&mut self, name: &str, width: i64, epsilon: f64) -> Result<Norm> {
        let norm = self.rms_norm(name, width, epsilon)?;
        Ok(Norm { bias: Some(self.pretrained(format!("{name}.bias"), &[width], Role::Other)?), ..norm })
    }

    pub fn rms_norm(&mut self, name: &str, width: i64, epsilon: f64) -> Result<Norm> {
        Ok(Norm { weight: self.pretrained(format!("{name}.weight"), &[width], Role::Other)?, bias: None, epsilon })
    }

    pub fn linear(&mut self, name: &str, size: Size) -> Result<Linear> {
        let weight = self.pretrained(format!("{name}.weight"), &size.shape(), Role::Matrix)?;
        let bias =
            size.bias.then(|| self.pretrained(format!("{name}.bias"), &[size.outputs], Role::Other)).transpose()?;
        Ok(self.adapted(name, size, weight, bias))
    }

    /// A language model's last layer. If it is `tied`, its weight is that table.
    pub fn output_layer(&mut self, name: &str, size: Size, tied: Option<Table>) -> Result<Linear> {
        let layer = match tied {
            Some(table) => self.adapted(name, size, table.weight, None),
            None => self.linear(name, size)?,
        };
        self.built.tied = tied.map(|table| (name.to_owned(), table.weight));
        self.built.roles[layer.weight.index()] = Role::Other;
        self.built.trains_output = layer.addition.is_some() || self.built.layout.spec(layer.weight).trainable;
        Ok(layer)
    }

    /// A layer that some checkpoints lack, and that is then new.
    pub fn optional_linear(&mut self, name: &str, size: Size, deviation: f64) -> Result<Linear> {
        if self.stored.find(&format!("{name}.weight")).is_some_and(|(stored, _)| !self.stored.is_overlaid(stored)) {
            return self.linear(name, size);
        }
        self.built.new_modules.insert(name.to_owned());
        Ok(self.new_linear(name, size, [Origin::Normal { deviation }, Origin::Constant(0.0)], true))
    }

    /// A layer of a classifier. It always trains, from the stored one if that was for the same classes.
    pub fn head_linear(&mut self, name: &str, size: Size, deviation: f64) -> Linear {
        self.built.new_modules.extend(name.split('.').next().map(String::from));
        self.new_linear(name, size, [Origin::Normal { deviation }, Origin::Constant(0.0)], self.keeps_head)
    }

    /// A layer of a model that is not pretrained, with PyTorch's first values.
    pub fn plain_linear(&mut self, name: &str, size: Size, is_head: bool) -> Linear {
        let origin = Origin::Uniform { inputs: size.inputs };
        self.new_linear(name, size, [origin.clone(), origin], self.keeps_head || !is_head)
    }

    /// One of the model's own. `None` if the rate is zero.
    pub fn dropout(&mut self, rate: Fraction) -> Option<Dropout> {
        self.dropout_at(self.settings.dropout.unwrap_or(rate).0)
    }

    pub(super) fn dropout_at(&mut self, rate: f64) -> Option<Dropout> {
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

    /// `origins` are the weight's and the bias's, unless it `takes_stored` ones.
    fn new_linear(&mut self, name: &str, size: Size, [weight, bias]: [Origin; 2], takes_stored: bool) -> Linear {
        self.reads(size.inputs);
        let mut declare = |part: &str, shape: &[i64], origin| match takes_stored {
            true => self.drawn(format!("{name}.{part}"), shape, origin),
            false => self.declare(format!("{name}.{part}"), shape, origin, true),
        };
        let weight = declare("weight", &size.shape(), weight);
        let bias = size.bias.then(|| declare("bias", &[size.outputs], bias));
        Linear { weight, bias, orientation: size.orientation, addition: None }
    }

    fn adapted(&mut self, name: &str, size: Size, weight: Param, bias: Option<Param>) -> Linear {
        self.reads(size.inputs);
        Linear { weight, bias, orientation: size.orientation, addition: self.adapt_linear(name, size, weight) }
    }

    fn outputs_of(&self, layer: &Linear) -> i64 {
        self.built.layout.spec(layer.weight).shape[usize::from(layer.orientation == Orientation::InputsFirst)]
    }

    /// peft saves the weight of a table or an output layer that it adapts, in case the vocabulary grew.
    fn is_copy_of_base(&self, name: &str) -> Result<bool> {
        let Some((layer, _)) = name.split_once(".base_layer.") else { return Ok(false) };
        let adapted = self.built.adapted.iter().find(|adapted| adapted.name == layer);
        let Some(base) = adapted.and_then(|adapted| self.built.origins[adapted.weight.index()].stored_name()) else {
            return Ok(false);
        };
        let (copy, base) = (self.stored.whole(name)?, self.stored.whole(base)?);
        Ok(copy.equal(&base.to_kind(copy.kind())))
    }

    fn is_frozen(&self, name: &str) -> bool {
        self.settings.frozen.iter().any(|Name(part)| holds(name, part))
    }

    fn declare(&mut self, name: String, shape: &[i64], origin: Origin, trainable: bool) -> Param {
        self.built.origins.push(origin);
        self.built.roles.push(Role::Other);
        let is_held_still = trainable && (self.settings.is_final || self.is_frozen(&name));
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
    pub(super) orientation: Orientation,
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
