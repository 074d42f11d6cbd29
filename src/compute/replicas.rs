//! A group's working copies of the trainable values: one row of a flat buffer for each client.

use tch::{Kind, Tensor};

use super::gradient::Gradient;
use super::host::upload;
use super::layout::{Layout, Param};
use super::libtorch::add_scaled;
use super::weights::{Frozen, Plain, Weights};

/// Each client's row starts on a cache line.
const ALIGNMENT: usize = 16;

pub struct Replicas<'a> {
    layout: &'a Layout,
    frozen: &'a Frozen,
    start: &'a Tensor,
    /// `[clients, width]`: the held rows of the lookup table, then everything else, then zeros up to the alignment.
    values: Tensor,
    gradients: Tensor,
    /// `[clients, rows]`: which rows of the lookup table each client holds, its last one repeated as filling.
    rows: Option<Tensor>,
}

impl<'a> Replicas<'a> {
    /// Copies the flat buffer `start` for each client. Given `rows`, ascending ids for each client, only those rows of
    /// the lookup table are copied.
    pub fn new(
        layout: &'a Layout,
        frozen: &'a Frozen,
        start: &'a Tensor,
        clients: usize,
        rows: Option<&[Vec<u32>]>,
    ) -> Self {
        let rows = rows.filter(|_| layout.lookup().is_some()).map(|rows| {
            let most = rows.iter().map(Vec::len).max().unwrap_or(0);
            let filled = rows.iter().flat_map(|ids| (0..most).map(|slot| i64::from(ids[slot.min(ids.len() - 1)])));
            upload(&filled.collect::<Vec<_>>(), &[clients as i64, -1], start.device())
        });
        let mut replicas = Self { layout, frozen, start, values: Tensor::new(), gradients: Tensor::new(), rows };
        let (table, rest) = replicas.split(start);
        let (held, rest_length) = (table.as_ref().map_or(0, |held| held.numel() / clients), rest.numel());
        let width = (held + rest_length).next_multiple_of(ALIGNMENT);
        for buffer in [&mut replicas.values, &mut replicas.gradients] {
            *buffer = Tensor::empty([clients as i64, width as i64], (Kind::Float, start.device()));
            drop(buffer.slice(1, (held + rest_length) as i64, None, 1).zero_());
        }
        if let Some(table) = table {
            replicas.values.narrow(1, 0, held as i64).copy_(&table);
        }
        replicas.values.narrow(1, held as i64, rest_length as i64).copy_(&rest);
        replicas
    }

    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// The weights of the first `clients` clients, which are those that still have steps to take.
    pub fn first(&self, clients: usize) -> Active {
        let first = |tensor: &Tensor| tensor.narrow(0, 0, clients as i64);
        let (values, gradients) = (first(&self.values), first(&self.gradients));
        let held = self.rows.as_ref().map(|rows| rows.size()[1]);
        Active {
            weights: Plain::joining(self.layout.views(&values, held), self.frozen),
            targets: self.layout.views(&gradients, held).into_iter().map(|view| view.map(Gradient::new)).collect(),
            rows: self.layout.lookup().zip(self.rows.as_ref().map(first)),
            values,
            gradients,
        }
    }

    /// Adds each client's change since the start, times its share, to the flat buffer `sum`.
    pub fn add_changes(self, shares: &[f32], sum: &Tensor) {
        let (table, rest) = self.split(self.start);
        let shares_tensor = upload(shares, &[-1], sum.device());
        let (held, rest_length) = (table.as_ref().map_or(0, |held| held.size()[1]), rest.size()[0]);
        if let (Some(table), Some(rows)) = (table, &self.rows) {
            let changes = (self.values.narrow(1, 0, held) - table) * shares_tensor.unsqueeze(1);
            drop(self.table_in(sum).index_add_(0, &rows.view(-1), &changes.reshape([rows.numel() as i64, -1])));
        }
        let changes = self.values.narrow(1, held, rest_length).g_sub_(&rest);
        let mut sum = sum.slice(0, -rest_length, None, 1);
        match shares {
            [share] => add_scaled(&sum, &changes.get(0), f64::from(*share)),
            _ => drop(sum.addmv_(&changes.tr(), &shares_tensor)),
        }
    }

    /// The held rows of a flat buffer's table, as `[clients, values]`, and what follows the table.
    fn split(&self, flat: &Tensor) -> (Option<Tensor>, Tensor) {
        let Some(rows) = &self.rows else { return (None, flat.shallow_clone()) };
        let table = self.table_in(flat);
        let held = table.index_select(0, &rows.view(-1)).view([rows.size()[0], -1]);
        (Some(held), flat.slice(0, table.numel() as i64, None, 1))
    }

    fn table_in(&self, flat: &Tensor) -> Tensor {
        let spec = self.layout.spec(self.layout.lookup().expect("rows are held only of a lookup table"));
        flat.narrow(0, 0, spec.values()).view(&spec.shape[..])
    }
}

/// The clients of a group that take the next step.
pub struct Active {
    weights: Plain,
    targets: Vec<Option<Gradient>>,
    rows: Option<(Param, Tensor)>,
    values: Tensor,
    gradients: Tensor,
}

impl Active {
    pub fn clients(&self) -> usize {
        self.values.size()[0] as usize
    }

    /// Ends a step's backward passes, and gives the values and their gradients, each `[clients, width]`.
    pub fn finish_step(&self) -> (&Tensor, &Tensor) {
        self.targets.iter().flatten().for_each(Gradient::settle);
        (&self.values, &self.gradients)
    }
}

impl Weights for Active {
    fn value(&self, param: Param) -> Tensor {
        self.weights.value(param)
    }

    fn gradient(&self, param: Param) -> Option<Gradient> {
        self.targets[param.0].clone()
    }

    fn rows(&self, param: Param) -> Option<&Tensor> {
        self.rows.as_ref().filter(|(table, _)| *table == param).map(|(_, rows)| rows)
    }
}
