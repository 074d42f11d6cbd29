//! One forward pass through a list of stages.

use tch::{Device, Tensor};

use super::generation::Recall;
use super::packing::{Packing, Queries};
use crate::compute::{Dropout, Weights};

/// What a stage needs besides its input.
pub struct Pass<'a> {
    pub weights: &'a dyn Weights,
    /// Present for text.
    pub packing: Option<&'a Packing>,
    /// Each row's dropout key, `[clients, rows, 1]`. Without them, dropout is off.
    pub keys: Option<Tensor>,
    /// Present if the pass is one of training.
    pub training: Option<Training<'a>>,
    /// Present while text is generated.
    pub recall: Option<&'a Recall<'a>>,
    pub device: Device,
}

#[derive(Clone, Copy)]
pub struct Training<'a> {
    /// How many examples each client has in the batch. The rest of its rows are filling.
    pub examples: &'a [usize],
    /// Whether these rows have been through the stage before, and have moved its statistics then.
    pub is_repeat: bool,
}

impl<'a> Pass<'a> {
    /// With nothing but the weights.
    pub fn plain(weights: &'a dyn Weights, device: Device) -> Self {
        Self { weights, packing: None, keys: None, training: None, recall: None, device }
    }

    pub(super) fn repeated(&self) -> Self {
        let training = self.training.map(|training| Training { is_repeat: true, ..training });
        Self { training, ..self.with_keys(Tensor::shallow_clone) }
    }

    /// The same pass over those rows alone that the loss reads.
    pub fn at_read_rows(&self) -> Self {
        self.with_keys(|keys| self.packing.map_or_else(|| keys.shallow_clone(), |packing| packing.read_rows(keys)))
    }

    /// The same pass over a range of each client's rows.
    pub fn piece(&self, start: i64, length: i64) -> Self {
        self.with_keys(|keys| keys.narrow(1, start, length))
    }

    pub(super) fn at(&self, queries: Queries) -> Self {
        if queries == Queries::Read { self.at_read_rows() } else { self.with_keys(Tensor::shallow_clone) }
    }

    pub(super) fn packing(&self) -> &Packing {
        self.packing.expect("a model of text is given text")
    }

    fn with_keys(&self, select: impl FnOnce(&Tensor) -> Tensor) -> Self {
        Self { keys: self.keys.as_ref().map(select), ..*self }
    }
}

/// A layer, or any run of layers, from `[clients, rows, ...]` to the same.
pub trait Stage {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor;
}

pub type Stages = Vec<Box<dyn Stage>>;

impl Stage for Stages {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        self.iter().fold(x.shallow_clone(), |x, stage| stage.forward(&x, pass))
    }
}

impl<S: Stage> Stage for Option<S> {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        self.as_ref().map_or_else(|| x.shallow_clone(), |stage| stage.forward(x, pass))
    }
}

impl Stage for Dropout {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        pass.keys.as_ref().map_or_else(|| x.shallow_clone(), |keys| self.features(x, keys))
    }
}
