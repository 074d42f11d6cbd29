//! A group's working copies of the trainable values: one row of a flat buffer for each client.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::changes::{Changes, HeldRows};
use super::gradient::Gradient;
use super::host::upload;
use super::layout::{Layout, Param};
use super::libtorch::add_scaled;
use super::matmul::{Write, product_into};
use super::weights::{Frozen, Plain, Weight, Weights};

/// Each client's row starts on a cache line.
const ALIGNMENT: usize = 16;

pub struct Replicas<'a> {
    layout: &'a Layout,
    frozen: &'a Frozen,
    /// Where the clients started: the held rows of the lookup table, `[clients, values]`, and everything after it.
    start: (Option<Tensor>, Tensor),
    /// `[clients, width]`: the held rows of the lookup table, then everything else, then zeros up to the alignment.
    values: Tensor,
    gradients: Tensor,
    /// The width without those zeros.
    length: i64,
    held: Option<HeldRows>,
    /// `[clients, statistics]`.
    pub statistics: Tensor,
}

impl<'a> Replicas<'a> {
    /// Copies the flat buffer `start` for each client. Given `rows`, ascending ids for each client, only those rows of
    /// the lookup table are copied.
    pub fn new(
        layout: &'a Layout,
        frozen: &'a Frozen,
        start: &Tensor,
        clients: usize,
        rows: Option<&[Vec<u32>]>,
    ) -> Self {
        let (device, clients) = (start.device(), clients as i64);
        let held = rows.zip(layout.lookup()).map(|(rows, table)| {
            let most = rows.iter().map(Vec::len).max().unwrap_or(0);
            let filled = rows.iter().flat_map(|ids| (0..most).map(|slot| i64::from(ids[slot.min(ids.len() - 1)])));
            let table_shape = layout.spec(table).shape[..].try_into().expect("a table has two dimensions");
            HeldRows { ids: upload(&filled.collect::<Vec<_>>(), &[clients, -1], device), table_shape }
        });
        let start = held.as_ref().map_or((None, start.shallow_clone()), |held| {
            let (table, rest) = held.split(start);
            (Some(table.index_select(0, &held.ids.view(-1)).view([clients, -1])), rest)
        });
        let length = held.as_ref().map_or(0, HeldRows::length) + start.1.size()[0];
        let [values, gradients] = [(); 2].map(|()| {
            let buffer =
                Tensor::empty([clients, (length as usize).next_multiple_of(ALIGNMENT) as i64], (Kind::Float, device));
            drop(buffer.slice(1, length, None, 1).zero_());
            buffer
        });
        let replicas = Self {
            layout,
            frozen,
            start,
            values,
            gradients,
            length,
            held,
            statistics: frozen.statistics.repeat([clients, 1]),
        };
        replicas.beside_start().for_each(|(mut values, start)| values.copy_(start));
        replicas
    }

    /// The part of a buffer like [`Self::values`] that is not filling.
    pub fn unpadded(&self, buffer: &Tensor) -> Tensor {
        buffer.narrow(1, 0, self.length)
    }

    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// The weights of the first `clients` clients, which are those that still have steps to take.
    pub fn first(&self, clients: usize) -> Active {
        let first = |tensor: &Tensor| tensor.narrow(0, 0, clients as i64);
        let (values, gradients) = (first(&self.values), first(&self.gradients));
        let held = self.held.as_ref().map(|held| held.ids.size()[1]);
        Active {
            weights: Plain::joining(self.own(clients), self.frozen),
            statistics: first(&self.statistics),
            targets: self.layout.views(&gradients, held).into_iter().map(|view| view.map(Gradient::new)).collect(),
            rows: self.layout.lookup().zip(self.held.as_ref().map(|held| first(&held.ids))),
            values,
            gradients,
        }
    }

    /// The first clients' copies of each parameter that trains or is a statistic.
    pub fn own(&self, clients: usize) -> Vec<Option<Tensor>> {
        let [values, statistics] = [&self.values, &self.statistics].map(|all| all.narrow(0, 0, clients as i64));
        self.layout.all_views(&values, self.held.as_ref().map(|held| held.ids.size()[1]), &statistics)
    }

    /// How far each client has moved since the start.
    pub fn into_changes(self) -> Changes {
        self.beside_start().for_each(|(mut values, start)| values -= start);
        Changes::new(self.unpadded(&self.values), self.held)
    }

    /// Each part of the values, with where it started.
    fn beside_start(&self) -> impl Iterator<Item = (Tensor, &Tensor)> {
        let (table, rest) = &self.start;
        let table_length = self.held.as_ref().map_or(0, HeldRows::length);
        let table = table.as_ref().map(|table| (self.values.narrow(1, 0, table_length), table));
        table.into_iter().chain([(self.values.slice(1, table_length, self.length, 1), rest)])
    }
}

/// The clients of a group that take the next step.
pub struct Active {
    weights: Plain,
    /// `[clients, statistics]`.
    pub statistics: Tensor,
    targets: Vec<Option<Gradient>>,
    rows: Option<(Param, Tensor)>,
    values: Tensor,
    gradients: Tensor,
}

impl Active {
    pub fn clients(&self) -> usize {
        self.values.size()[0] as usize
    }

    /// `[clients, width]`.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Forgets the gradients of the step before.
    pub fn begin_step(&self) {
        self.targets.iter().flatten().for_each(Gradient::restart);
    }

    /// `[clients, width]`, once the step's backward passes have ended.
    pub fn gradients(&self) -> &Tensor {
        self.targets.iter().flatten().for_each(|target| drop(target.sum()));
        &self.gradients
    }

    /// Takes a step of plain SGD.
    pub fn descend(&self, rate: f64) {
        let move_run = |run: Range<i64>| {
            let [values, gradients] = [&self.values, &self.gradients].map(|all| all.slice(1, run.start, run.end, 1));
            add_scaled(&values, &gradients, -rate);
        };
        let mut written = 0..0;
        for target in self.targets.iter().flatten() {
            let (start, end) = (written.end, written.end + target.values());
            if let Some([left, right]) = target.factors() {
                let values = self.values.slice(1, start, end, 1).view([-1, left.size()[1], right.size()[2]]);
                product_into(&values, Write::Add, &(left * -rate), &right);
                move_run(std::mem::replace(&mut written, end..end));
            } else {
                drop(target.sum());
                written.end = end;
            }
        }
        move_run(written);
    }
}

impl Weights for Active {
    fn weight(&self, param: Param) -> Weight {
        self.weights.weight(param)
    }

    fn gradient(&self, param: Param) -> Option<Gradient> {
        self.targets[param.0].clone()
    }

    fn rows(&self, param: Param) -> Option<&Tensor> {
        self.rows.as_ref().filter(|(table, _)| *table == param).map(|(_, rows)| rows)
    }
}
