//! What every party has: its share of the model, with an optimizer, and files to keep both in.
//!
//! The files go by block and not by party, so that a run can go on with other ranks. The store's client 0 is all that is no
//! block, and client `n + 1` is block `n`.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::message::Update;
use crate::compute::{Active, Descent, Layout, Optimizer, Replicas, backward, squared_norms};
use crate::federation::{Held, Index, Store};
use crate::model::{Model, Pass, Placed, Spread, Trace};

pub(super) const KEPT: [&str; 3] = ["values", "mean", "square"];

pub struct Party<'a> {
    pub(super) model: &'a Model,
    pub(super) device: Device,
    pub(super) weights: Active,
    optimizer: Optimizer,
    store: Store,
}

/// A run of stages that has gone forward.
pub(super) struct Leg {
    stages: Range<usize>,
    input: Tensor,
    trace: Trace,
}

impl<'a> Party<'a> {
    /// `model` is the party's [`Model::part`].
    pub fn new(model: &'a Model, device: Device, descent: Descent, store: Store) -> Result<Self> {
        let (frozen, start) =
            (model.frozen_weights(&Spread::new(model, &[device]), None)?, model.starting_values()?.to(device));
        let weights = Replicas::new(&model.layout, &frozen, &start, 1, None).first(1);
        // The norm that counts is the whole model's.
        let optimizer = Optimizer::new(Descent { clip_norm: None, ..descent }, &model.layout, weights.values());
        Ok(Self { model, device, weights, optimizer, store })
    }

    /// `input` gets a gradient if it asks for one.
    pub(super) fn forward(&self, stages: Range<usize>, input: Tensor, pass: &Pass) -> Leg {
        Leg {
            trace: Trace::new(&self.placed(stages.clone(), pass), &input, self.model.forgets_activations()),
            stages,
            input,
        }
    }

    /// From the output's gradient to the input's.
    pub(super) fn backward(&self, leg: Leg, gradient: &Tensor, pass: &Pass) -> Tensor {
        let input = leg.input.shallow_clone();
        if leg.output().requires_grad() {
            backward(leg.output(), gradient);
        }
        self.finish(leg, pass);
        input.grad()
    }

    /// For a backward pass that has reached the leg's output.
    pub(super) fn finish(&self, leg: Leg, pass: &Pass) {
        leg.trace.finish(&self.placed(leg.stages, pass));
    }

    /// Ends a step's backward passes.
    pub(super) fn squared_norm(&self) -> (Tensor, f64) {
        let gradients = self.weights.gradients();
        self.weights.begin_step();
        (
            gradients.shallow_clone(),
            if gradients.numel() == 0 { 0.0 } else { squared_norms(gradients).double_value(&[0, 0]) },
        )
    }

    pub(super) fn step(&self, mut gradients: Tensor, Update { factor, rate, number }: Update) {
        if factor != 1.0 {
            gradients *= factor;
        }
        if gradients.numel() > 0 {
            self.optimizer.step(0..1, [self.weights.values(), &gradients], rate, number);
        }
    }

    pub(super) fn save(&self, round: usize) -> Result<Index> {
        let save_unit = |(client, unit): (usize, Layout)| {
            let save = |(name, flat): (&str, &Tensor)| {
                let own = Tensor::empty([unit.trainable_values()], (Kind::Float, Device::Cpu));
                copy_by_name(&self.model.layout, &flat.get(0), &unit, &own);
                Ok((name.to_owned(), self.store.write(client, name, round, &own, &unit)?))
            };
            Ok((client, self.kept().map(save).collect::<Result<Held>>()?))
        };
        units(self.model).map(save_unit).collect()
    }

    pub(super) fn restore(&self, index: &Index) -> Result<()> {
        self.kept().try_for_each(|(name, flat)| read_into(&flat.get(0), name, self.model, &self.store, index))
    }

    fn kept(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        KEPT.into_iter().zip([self.weights.values()].into_iter().chain(&self.optimizer.buffers))
    }

    fn placed<'p>(&'p self, stages: Range<usize>, pass: &'p Pass) -> Vec<Placed<'p>> {
        self.model.body[stages].iter().map(|stage| (&**stage, pass)).collect()
    }
}

impl Leg {
    pub(super) fn output(&self) -> &Tensor {
        &self.trace.output
    }
}

/// The whole model's trainable values, from all the parties' files.
pub fn assemble(model: &Model, store: &Store, index: &Index) -> Result<Tensor> {
    let flat = model.starting_values()?;
    read_into(&flat, KEPT[0], model, store, index).map(|()| flat)
}

fn read_into(flat: &Tensor, name: &str, model: &Model, store: &Store, index: &Index) -> Result<()> {
    for (client, unit) in units(model) {
        if let Some(&version) = index.get(&client).and_then(|held| held.get(name)) {
            copy_by_name(&unit, &store.read(client, name, version, &unit)?, &model.layout, flat);
        }
    }
    Ok(())
}

/// Each of the store's clients of which the model trains anything, with just that.
fn units(model: &Model) -> impl Iterator<Item = (usize, Layout)> {
    let unit = |client: usize| (client, model.layout.only(|param| model.block_of(param) == client.checked_sub(1)));
    (0..=model.blocks.len()).map(unit).filter(|(_, unit)| unit.trainable_values() > 0)
}

/// Of the parameters that both have.
fn copy_by_name(from: &Layout, source: &Tensor, to: &Layout, target: &Tensor) {
    let sources: HashMap<String, Tensor> = from.named(source).into_iter().collect();
    for (name, mut view) in to.named(target) {
        sources.get(&name).inspect(|source| view.copy_(source));
    }
}
