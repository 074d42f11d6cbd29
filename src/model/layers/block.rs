//! A transformer block.

use tch::Tensor;

use super::{Activation, Attention, Linear, Norm};
use crate::compute::{Dropout, Param, gated_silu};
use crate::model::packing::Queries;
use crate::model::{Pass, Stage};

pub struct Block {
    /// Of the input, before all else.
    pub entry: Option<Norm>,
    pub order: NormOrder,
    pub attention: Residual<Attention>,
    pub feed_forward: Residual<FeedForward>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum NormOrder {
    /// `x + f(norm(x))`, as in GPT-2.
    Before,
    /// `norm(x + f(x))`, as in BERT.
    After,
}

/// A branch that is added to its own input.
pub struct Residual<T> {
    pub branch: T,
    pub dropout: Option<Dropout>,
    pub norm: Norm,
}

pub struct FeedForward {
    pub up: Linear,
    pub activation: Activation,
    /// If present, the activation is applied to this, and multiplies `up`.
    pub gate: Option<Linear>,
    pub down: Linear,
}

/// A block's place in its model.
pub struct Site {
    pub number: usize,
    /// The last block computes only the rows that the loss reads.
    pub queries: Queries,
    /// Prefix tuning's rows, each a key and then a value.
    pub prefix: Option<Param>,
}

impl Stage for (Block, Site) {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let (Block { entry, order, attention, feed_forward }, site @ Site { queries, .. }) = self;
        let x = &entry.forward(x, pass);
        let attended = attention.branch.forward(&attention.enter(x, pass, *order), pass, site);
        let pass = &pass.at(*queries);
        let x = attention.leave(&pass.packing().rows(x, *queries), &attended, pass, *order);
        let fed = feed_forward.branch.forward(&feed_forward.enter(&x, pass, *order), pass);
        feed_forward.leave(&x, &fed, pass, *order)
    }
}

impl<T> Residual<T> {
    fn enter(&self, x: &Tensor, pass: &Pass, order: NormOrder) -> Tensor {
        if order == NormOrder::Before { self.norm.forward(x, pass) } else { x.shallow_clone() }
    }

    fn leave(&self, x: &Tensor, branch: &Tensor, pass: &Pass, order: NormOrder) -> Tensor {
        let sum = x + self.dropout.forward(branch, pass);
        if order == NormOrder::After { self.norm.forward(&sum, pass) } else { sum }
    }
}

impl Stage for FeedForward {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let up = self.up.forward(x, pass);
        let hidden = match &self.gate {
            Some(gate) if matches!(self.activation, Activation::Silu) => gated_silu(&gate.forward(x, pass), &up),
            Some(gate) => self.activation.forward(&gate.forward(x, pass), pass) * up,
            None => self.activation.forward(&up, pass),
        };
        self.down.forward(&hidden, pass)
    }
}
