//! What the clients of a group send: one vector each, usually how far the client moved the trainable values.

use tch::{Kind, Tensor};

use super::host::upload;
use super::libtorch::add_scaled;

/// What the clients of a group send: a vector each.
pub struct Changes {
    /// `[clients, values]`: the held rows of the lookup table, if any, and then the rest.
    values: Tensor,
    held: Option<HeldRows>,
}

/// The rows of a table, at the start of a flat buffer, that each client holds. The others do not change.
pub(super) struct HeldRows {
    /// `[clients, rows]`, ascending, with a client's last one repeated as filling.
    pub ids: Tensor,
    pub table_shape: [i64; 2],
}

impl HeldRows {
    /// How many values each client holds of the table.
    pub fn length(&self) -> i64 {
        self.ids.size()[1] * self.table_shape[1]
    }

    /// The table, and what follows it.
    pub fn split(&self, flat: &Tensor) -> (Tensor, Tensor) {
        let length = self.table_shape.iter().product();
        (flat.narrow(0, 0, length).view(self.table_shape), flat.slice(0, length, None, 1))
    }
}

impl Changes {
    /// From `[clients, values]`.
    pub fn whole(values: Tensor) -> Self {
        Self { values, held: None }
    }

    pub(super) fn new(values: Tensor, held: Option<HeldRows>) -> Self {
        Self { values, held }
    }

    /// `[clients, values]`, to read or to change in place.
    pub fn dense(&mut self) -> &Tensor {
        if let Some(held) = self.held.take() {
            let (clients, [rows, width]) = (self.values.size()[0], held.table_shape);
            let rest = self.values.slice(1, held.length(), None, 1);
            let dense = Tensor::zeros([clients, rows * width + rest.size()[1]], (Kind::Float, rest.device()));
            let (table, ids) =
                (self.values.narrow(1, 0, held.length()), held.ids.unsqueeze(2).expand([-1, -1, width], false));
            drop(dense.narrow(1, 0, rows * width).view([clients, rows, width]).scatter_add_(
                1,
                &ids,
                &table.unflatten(1, [-1, width]),
            ));
            dense.slice(1, rows * width, None, 1).copy_(&rest);
            self.values = dense;
        }
        &self.values
    }

    /// Multiplies each client's vector by its factor, `[clients, 1]`.
    pub fn scale(&mut self, factors: &Tensor) {
        self.values *= factors;
    }

    /// Shortens each client's vector to this length, if it is longer. Nothing is read from the device.
    pub fn clip(&mut self, limit: f64) {
        let norms = self.values.square().sum_dim_intlist(1, true, None).sqrt();
        self.scale(&(norms.reciprocal() * limit).clamp_max(1.0));
    }

    /// Adds each client's vector, times its share, to the flat buffer `sum`.
    pub fn add_to(&self, sum: &Tensor, shares: &[f32]) {
        let shares_tensor = upload(shares, &[-1], sum.device());
        let (mut sum, mut rest) = (sum.shallow_clone(), self.values.shallow_clone());
        if let Some(held) = &self.held {
            let mut table;
            (table, sum) = held.split(&sum);
            let rows = self.values.narrow(1, 0, held.length()) * shares_tensor.unsqueeze(1);
            drop(table.index_add_(0, &held.ids.view(-1), &rows.reshape([held.ids.numel() as i64, -1])));
            rest = rest.slice(1, held.length(), None, 1);
        }
        match shares {
            [share] => add_scaled(&sum, &rest.get(0), f64::from(*share)),
            _ => drop(sum.addmv_(&rest.tr(), &shares_tensor)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compute::download;

    /// Two clients, a table of three rows of one value, and one value after it. The second client holds one row.
    fn compact() -> Changes {
        let held = HeldRows { ids: Tensor::from_slice2(&[[0_i64, 2], [1, 1]]), table_shape: [3, 1] };
        Changes::new(Tensor::from_slice2(&[[1_f32, 2.0, 2.0], [0.3, 0.0, 0.4]]), Some(held))
    }

    #[test]
    fn held_rows_sum_clip_and_spread_like_whole_vectors() {
        assert_eq!(download::<f32>(compact().dense()), [1.0, 0.0, 2.0, 2.0, 0.0, 0.3, 0.0, 0.4]);
        for mut changes in [compact(), Changes::whole(compact().dense().copy())] {
            let sum = Tensor::zeros([4], tch::kind::FLOAT_CPU);
            changes.clip(1.5);
            changes.add_to(&sum, &[1.0, 10.0]);
            assert!(sum.allclose(&Tensor::from_slice(&[0.5_f32, 3.0, 1.0, 5.0]), 1e-6, 0.0, false), "{sum}");
        }
    }
}
