//! The source that a layer asks for its weights.

use tch::{Device, Kind, Tensor};

use super::gradient::{Gradient, differentiable};
use super::layout::{Layout, Param};
use super::quantised::Quantised;

/// Hands out a model's weights for one pass.
pub trait Weights {
    /// `[clients, ...]` where each client of the group has its own copy, and `[1, ...]` where they share one.
    fn weight(&self, param: Param) -> Weight;

    fn value(&self, param: Param) -> Tensor {
        self.weight(param).dense()
    }

    /// Each client's rows of a table at its `places`, `[clients, count]`.
    fn look_up(&self, param: Param, places: &Tensor) -> Tensor {
        let Weight { kept: Kept::Plain(table), usage } = self.weight(param) else { panic!("no table is quantised") };
        usage.cast(&gather_rows(&table, &places.to(table.device())))
    }

    /// Where the parameter's gradient goes, if it is being trained.
    fn gradient(&self, _param: Param) -> Option<Gradient> {
        None
    }

    /// If the value holds only some rows of a table: their ids, `[clients, rows]`, ascending.
    fn rows(&self, _param: Param) -> Option<&Tensor> {
        None
    }
}

fn gather_rows(table: &Tensor, places: &Tensor) -> Tensor {
    let (copies, _, width) = table.size3().expect("a table is [copies, rows, width]");
    let index = places.reshape([copies, -1, 1]).expand([-1, -1, width], false);
    table.gather(1, &index, false).view([places.size()[0], -1, width])
}

/// A parameter's value for use in ordinary libtorch operators, whose gradient then reaches its place.
pub fn tracked(weights: &dyn Weights, param: Param) -> Tensor {
    let value = weights.value(param);
    let Some(target) = weights.gradient(param) else { return value };
    let backward = move |gradient: &Tensor| {
        target.add(gradient);
        None
    };
    differentiable(&value, true, |value| (value, backward))
}

/// In which type and where a layer computes with a parameter.
#[derive(Clone, Copy, PartialEq)]
pub struct Usage {
    pub kind: Kind,
    pub device: Device,
}

impl Usage {
    pub(super) fn cast(self, tensor: &Tensor) -> Tensor {
        tensor.to_device_(self.device, self.kind, false, false)
    }
}

/// A parameter as it is kept. A backward pass holds on to this, so that no dense copy outlives its product.
#[derive(Clone)]
pub struct Weight {
    pub(super) kept: Kept,
    pub(super) usage: Usage,
}

pub enum Kept {
    Plain(Tensor),
    Quantised(Quantised),
}

impl Weight {
    pub fn dense(&self) -> Tensor {
        match &self.kept {
            Kept::Plain(tensor) => self.usage.cast(tensor),
            Kept::Quantised(quantised) => self.usage.cast(&quantised.restored()).unsqueeze(0),
        }
    }
}

impl Clone for Kept {
    fn clone(&self) -> Self {
        match self {
            Self::Plain(tensor) => Self::Plain(tensor.shallow_clone()),
            Self::Quantised(quantised) => Self::Quantised(quantised.clone()),
        }
    }
}

/// All that is not trainable.
pub struct Frozen {
    /// For each parameter of a [`Layout`]: how it is used and, unless it is trainable, its value.
    pub weights: Vec<(Usage, Option<Kept>)>,
    /// The flat buffer of which the statistics' values are views.
    pub statistics: Tensor,
}

/// The frozen weights with the trainable values, all as they are kept.
pub struct Plain(Vec<Weight>);

impl Plain {
    /// One model, whose trainable values are the flat buffer `flat`.
    pub fn new(layout: &Layout, frozen: &Frozen, flat: &Tensor) -> Self {
        Self::joining(layout.views(&flat.unsqueeze(0), None), frozen)
    }

    pub(super) fn joining(trainable: Vec<Option<Tensor>>, frozen: &Frozen) -> Self {
        let either = |(trainable, (usage, frozen)): (Option<Tensor>, &(Usage, Option<Kept>))| Weight {
            kept: trainable.map(Kept::Plain).or_else(|| frozen.clone()).expect("frozen weights are loaded"),
            usage: *usage,
        };
        Self(trainable.into_iter().zip(&frozen.weights).map(either).collect())
    }
}

impl Weights for Plain {
    fn weight(&self, param: Param) -> Weight {
        self.0[param.0].clone()
    }
}
