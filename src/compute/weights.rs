//! The source that a layer asks for its weights.

use tch::Tensor;

use super::gradient::{Gradient, differentiable};
use super::layout::{Layout, Param};

/// Hands out a model's weights for one pass.
pub trait Weights {
    /// `[clients, ...]` where each client of the group has its own copy, and `[1, ...]` where they share one.
    fn value(&self, param: Param) -> Tensor;

    /// Where the parameter's gradient goes, if it is being trained.
    fn gradient(&self, _param: Param) -> Option<Gradient> {
        None
    }

    /// If the value holds only some rows of a table: their ids, `[clients, rows]`, ascending.
    fn rows(&self, _param: Param) -> Option<&Tensor> {
        None
    }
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

/// The weights that never change or travel, in the order of a [`Layout`], with `None` for each trainable one.
pub struct Frozen(pub Vec<Option<Tensor>>);

/// Weights that are stored just as they are used.
pub struct Plain {
    values: Vec<Tensor>,
}

impl Plain {
    /// One model, whose trainable values are the flat buffer `flat`.
    pub fn new(layout: &Layout, frozen: &Frozen, flat: &Tensor) -> Self {
        Self::joining(layout.views(&flat.unsqueeze(0), None), frozen)
    }

    pub(super) fn joining(trainable: Vec<Option<Tensor>>, frozen: &Frozen) -> Self {
        let either = |(trainable, frozen): (Option<Tensor>, &Option<Tensor>)| {
            trainable.unwrap_or_else(|| frozen.as_ref().expect("frozen weights are loaded").unsqueeze(0))
        };
        Self { values: trainable.into_iter().zip(&frozen.0).map(either).collect() }
    }
}

impl Weights for Plain {
    fn value(&self, param: Param) -> Tensor {
        self.values[param.0].shallow_clone()
    }
}
