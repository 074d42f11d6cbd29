//! One line of `metrics.jsonl`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::data::Split;
use crate::federation::Round;
use crate::task::{Metrics, Tally};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub round: usize,
    /// Of the whole round, its evaluation included.
    pub seconds: f64,
    pub clients: Vec<usize>,
    pub client_losses: Vec<f64>,
    pub examples: usize,
    pub train_loss: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub train_accuracy: Option<f64>,
    pub bytes_up: usize,
    pub bytes_down: usize,
    /// On an evaluated round: for each split, its loss and then the task's own metrics.
    #[serde(flatten)]
    pub scores: Map<String, Value>,
}

impl Record {
    pub(super) fn new(round: usize, Round { clients, traffic }: &Round) -> Self {
        let all: Tally = clients.iter().map(|(_, tally)| tally).sum();
        Self {
            round,
            seconds: 0.0,
            clients: clients.iter().map(|(client, _)| *client).collect(),
            client_losses: clients.iter().map(|(_, tally)| tally.loss()).collect(),
            examples: all.examples,
            train_loss: all.loss(),
            train_accuracy: all.accuracy(),
            bytes_up: traffic.up,
            bytes_down: traffic.down,
            scores: Map::new(),
        }
    }

    pub(super) fn add_scores(&mut self, split: Split, loss: f64, metrics: Metrics) {
        let named = [("loss", loss)].into_iter().chain(metrics);
        self.scores.extend(named.map(|(name, value)| (format!("{}_{name}", split.name()), value.into())));
    }
}
