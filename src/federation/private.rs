//! The parameters that never leave a client, as its batch norms do under FedBN.
//!
//! The server's copy of them is the mean of each cohort's. No client is sent it, and it counts as no traffic: it is there so
//! that data which is no client's can be scored, and so that the run has a model.

use tch::{Kind, Tensor};

use super::State;
use crate::compute::{Layout, Param};

/// Their name in a client's store.
pub const PRIVATE: &str = "private";

/// Each parameter's copies, `[clients, ...]`, if it trains or is a statistic.
pub type Views = Vec<Option<Tensor>>;

pub struct Private {
    /// Of a flat buffer of them alone.
    pub layout: Layout,
    /// How many of their values are statistics.
    pub statistics: usize,
    pub has_lookup: bool,
}

impl Private {
    pub fn new(layout: &Layout, params: &[Param]) -> Option<Self> {
        let statistics = params
            .iter()
            .filter(|&&param| layout.is_statistic(param))
            .map(|&param| layout.spec(param).values() as usize);
        let has_lookup = layout.lookup().is_some_and(|table| params.contains(&table));
        (!params.is_empty()).then(|| Self {
            layout: layout.of_these(|param| params.contains(&param)),
            statistics: statistics.sum(),
            has_lookup,
        })
    }

    /// How many of their values train.
    pub fn trainable_values(&self) -> usize {
        self.layout.trainable_values() as usize - self.statistics
    }

    /// `[clients, values]`.
    pub fn take(&self, from: &Views) -> Tensor {
        let own =
            from.iter().zip(self.layout.iter()).filter(|(_, (_, spec))| spec.trainable).flat_map(|(view, _)| view);
        let parts = Vec::from_iter(own.map(|view| view.reshape([view.size()[0], -1])));
        Tensor::cat(
            &Vec::from_iter(parts.iter().map(|part| part.to_device_(parts[0].device(), Kind::Float, false, false))),
            1,
        )
    }

    pub fn put(&self, rows: &Tensor, into: &Views) {
        let pairs =
            self.layout.views(rows, None).into_iter().zip(into).filter_map(|(own, view)| own.zip(view.as_ref()));
        pairs.for_each(|(own, view)| view.shallow_clone().copy_(&own));
    }
}

impl State {
    /// As those of one client.
    pub(super) fn views(&self, layout: &Layout) -> Views {
        layout.all_views(&self.values.unsqueeze(0), None, &self.statistics().unwrap_or(&self.values).unsqueeze(0))
    }
}
