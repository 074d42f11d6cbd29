//! What the server keeps between rounds.

use std::collections::BTreeMap;

use tch::{Device, Tensor};

const STATISTICS: &str = "statistics";
const AVERAGE: &str = "average";
const AVERAGE_STATISTICS: &str = "average_statistics";

/// Rank 0 replaces these tensors and never changes one in place, since a checkpoint may be reading it. The
/// exception is the values and buffers of an algorithm that replays, which a checkpoint can rebuild from the notes.
pub struct State {
    /// The model's trainable values.
    pub values: Tensor,
    /// The server optimizer's and the algorithm's, each like the values. One that is absent has its initial value.
    pub buffers: BTreeMap<String, Tensor>,
    /// Any other numbers that outlive a round, in host memory.
    pub notes: BTreeMap<String, Tensor>,
}

impl State {
    pub fn new(values: Tensor) -> Self {
        Self { values, buffers: BTreeMap::new(), notes: BTreeMap::new() }
    }

    /// The model's running statistics, as a flat buffer, if it has any.
    pub fn statistics(&self) -> Option<&Tensor> {
        self.notes.get(STATISTICS)
    }

    pub(super) fn set_statistics(&mut self, statistics: Tensor) {
        self.notes.insert(STATISTICS.to_owned(), statistics);
    }

    /// Moves the average of the rounds' models, of which this share stays.
    pub(super) fn average(&mut self, decay: f64) {
        let moved = |now: &Tensor, average: Option<&Tensor>| now.lerp(average.unwrap_or(now), decay);
        self.buffers.insert(AVERAGE.to_owned(), moved(&self.values, self.buffers.get(AVERAGE)));
        if let Some(statistics) = self.statistics().map(|now| moved(now, self.notes.get(AVERAGE_STATISTICS))) {
            self.notes.insert(AVERAGE_STATISTICS.to_owned(), statistics);
        }
    }

    /// The model that is scored and written: the moving average, if there is one.
    pub fn result(&self) -> Self {
        let mut result = self.to(self.values.device());
        result.values = result.buffers.remove(AVERAGE).unwrap_or(result.values);
        result.notes.remove(AVERAGE_STATISTICS).into_iter().for_each(|average| result.set_statistics(average));
        result
    }

    /// It shares memory with this one, if that is on the device already.
    pub fn to(&self, device: Device) -> Self {
        let buffers = self.buffers.iter().map(|(name, buffer)| (name.clone(), buffer.to(device))).collect();
        let notes = self.notes.iter().map(|(name, note)| (name.clone(), note.shallow_clone())).collect();
        Self { values: self.values.to(device), buffers, notes }
    }

    /// Replaces a buffer with what `next` makes of it, and gives that.
    pub(super) fn update(&mut self, name: &str, initial: f64, next: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
        let next = next(&self.buffers.remove(name).unwrap_or_else(|| self.values.full_like(initial)));
        self.buffers.insert(name.to_owned(), next.shallow_clone());
        next
    }
}
