use tch::Tensor;

use super::Norm;
use crate::compute::{Dropout, Param, Weights, differentiable};
use crate::model::{Pass, Stage};

/// The first stage of a model of text: from token ids to features.
pub struct Embedding {
    pub tokens: Table,
    /// With the row of position zero.
    pub positions: Option<(Table, i64)>,
    /// With its number of rows; RoBERTa has just one.
    pub segments: Option<(Table, i64)>,
    pub norm: Option<Norm>,
    pub dropout: Option<Dropout>,
}

impl Embedding {
    pub fn of_tokens(tokens: Table) -> Self {
        Self { tokens, positions: None, segments: None, norm: None, dropout: None }
    }
}

impl Stage for Embedding {
    fn forward(&self, ids: &Tensor, pass: &Pass) -> Tensor {
        let packing = pass.packing();
        let mut x = self.tokens.look_up(ids, pass.weights);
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
pub struct Table(pub Param);

impl Table {
    fn look_up(self, ids: &Tensor, weights: &dyn Weights) -> Tensor {
        let table = weights.value(self.0);
        let (copies, _, width) = table.size3().expect("a table is [copies, rows, width]");
        let slots = match weights.rows(self.0) {
            Some(held) => ids.searchsorted(held, false, false, "left", None::<Tensor>),
            None => ids.shallow_clone(),
        };
        let index = slots.view([copies, -1, 1]).expand([-1, -1, width], false);
        let found = table.gather(1, &index, false).view([ids.size()[0], -1, width]);
        let Some(target) = weights.gradient(self.0) else { return found };
        let backward = move |gradient: &Tensor| {
            drop(target.sum().scatter_add_(1, &index, &gradient.reshape([copies, -1, width])));
            None
        };
        differentiable(&found, true, |found| (found, backward))
    }
}
