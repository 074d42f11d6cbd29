use tch::Tensor;

use super::{Linear, LowRank, Norm};
use crate::compute::{Dropout, Param, Weights, differentiable, tracked};
use crate::model::{Pass, Stage};

/// The first stage of a model of text: from token ids to features.
pub struct Embedding {
    pub tokens: Table,
    /// Prompt tuning's features for the first positions, which take the place of their tokens'.
    pub prompt: Option<Param>,
    /// From the tokens' width to the model's, where they differ.
    pub projection: Option<Linear>,
    /// With the row of position zero.
    pub positions: Option<(Table, i64)>,
    /// With its number of rows; RoBERTa has just one.
    pub segments: Option<(Table, i64)>,
    pub norm: Option<Norm>,
    pub dropout: Option<Dropout>,
}

impl Embedding {
    pub fn of_tokens(tokens: Table) -> Self {
        Self { tokens, prompt: None, projection: None, positions: None, segments: None, norm: None, dropout: None }
    }
}

impl Stage for Embedding {
    fn forward(&self, ids: &Tensor, pass: &Pass) -> Tensor {
        let packing = pass.packing();
        let mut x = self.tokens.look_up(ids, pass.weights);
        if let Some(prompt) = self.prompt {
            let (positions, length) = (&packing.positions, packing.prompt as i64);
            let learnt = rows_of(prompt, &positions.clamp_max(length - 1), pass.weights);
            x = learnt.where_self(&positions.lt(length).unsqueeze(2), &x);
        }
        x = self.projection.forward(&x, pass);
        if let Some((table, rows)) = self.segments {
            x = x.g_add(&table.look_up(&packing.segments.clamp_max(rows - 1), pass.weights));
        }
        if let Some((table, first)) = self.positions {
            x = x.g_add(&table.look_up(&(&packing.positions + first), pass.weights));
        }
        self.dropout.forward(&self.norm.forward(&x, pass), pass)
    }
}

/// A `[rows, width]` parameter that is read by row.
#[derive(Clone, Copy)]
pub struct Table {
    pub weight: Param,
    /// Its `down` is `[rank, rows]`.
    pub low_rank: Option<LowRank>,
}

impl Table {
    pub fn look_up(self, ids: &Tensor, weights: &dyn Weights) -> Tensor {
        let found = rows_of(self.weight, ids, weights);
        let Some(factors) = self.low_rank else { return found };
        let down = tracked(weights, factors.down).expand([ids.size()[0], -1, -1], false);
        let narrow = down.gather(2, &ids.unsqueeze(1).expand([-1, down.size()[1], -1], false), false);
        found + factors.widen(&narrow.transpose(1, 2), weights)
    }
}

/// From `[clients, count]` to `[clients, count, width]`.
pub(super) fn rows_of(table: Param, ids: &Tensor, weights: &dyn Weights) -> Tensor {
    let places = match weights.rows(table) {
        Some(held) => ids.searchsorted(held, false, false, "left", None::<Tensor>),
        None => ids.shallow_clone(),
    };
    let found = weights.look_up(table, &places);
    let Some(target) = weights.gradient(table) else { return found };
    let backward = move |gradient: &Tensor| {
        let mut sum = target.sum();
        drop(sum.scatter_add_(1, &places.unsqueeze(2).expand_as(gradient), &gradient.to_kind(sum.kind())));
        None
    };
    differentiable(&found, true, |found| (found, backward))
}
