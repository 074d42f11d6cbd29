//! One line of `metrics.jsonl`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::saving::lower_is_better;
use crate::data::Split;
use crate::federation::split::Effort;
use crate::federation::{Method, Population, Round};
use crate::task::{Metrics, Tally};

/// A loss that there is none of, or that is not finite, is written as null.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub round: usize,
    /// Of the whole round, its evaluation included.
    pub seconds: f64,
    pub clients: Vec<usize>,
    pub client_losses: Vec<Option<f64>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped: Vec<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attackers: Option<Vec<usize>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub discarded: Vec<usize>,
    pub examples: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lr: Option<f64>,
    pub train_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub train_accuracy: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub train_reward_margin: Option<f64>,
    pub bytes_up: usize,
    pub bytes_down: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epsilon: Option<f64>,
    #[serde(flatten)]
    pub parties: Parties,
    /// On an evaluated round: for each split and then for the clients, the loss and then the task's own metrics.
    #[serde(flatten)]
    pub scores: Map<String, Value>,
}

/// For a split model: a number for each party, the leader's first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Parties {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub receive_seconds: Vec<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub forward_seconds: Vec<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub send_seconds: Vec<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub backward_seconds: Vec<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub update_seconds: Vec<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bytes_sent: Vec<usize>,
}

impl Parties {
    fn of(efforts: &[Effort]) -> Self {
        let [receive_seconds, forward_seconds, send_seconds, backward_seconds, update_seconds] =
            std::array::from_fn(|phase| efforts.iter().map(|effort| effort.seconds[phase]).collect());
        let bytes_sent = efforts.iter().map(|effort| effort.bytes_sent).collect();
        Self { receive_seconds, forward_seconds, send_seconds, backward_seconds, update_seconds, bytes_sent }
    }
}

impl Record {
    pub(super) fn new(
        Round { cohort, tallies, discarded, traffic, efforts, .. }: &Round,
        method: &Method,
        population: &Population,
    ) -> Self {
        let loss = |tally: &Tally| Some(tally.loss()).filter(|loss| loss.is_finite());
        let members = || cohort.members.iter().zip(tallies);
        let honest: Tally =
            members().filter(|(member, tally)| !member.attacks && loss(tally).is_some()).map(|(_, tally)| tally).sum();
        let attackers = cohort.members.iter().filter(|member| member.attacks).map(|member| member.client);
        Self {
            round: cohort.round,
            seconds: 0.0,
            clients: cohort.members.iter().map(|member| member.client).collect(),
            client_losses: tallies.iter().map(loss).collect(),
            dropped: cohort.dropped.clone(),
            attackers: method.is_attacked().then(|| attackers.collect()),
            discarded: discarded.clone(),
            examples: tallies.iter().map(|tally| tally.examples).sum(),
            lr: population.scheduled_rate(cohort.round),
            train_loss: loss(&honest),
            train_accuracy: honest.accuracy(),
            train_reward_margin: honest.margin(),
            bytes_up: traffic.up,
            bytes_down: traffic.down,
            epsilon: method.privacy.as_ref().and_then(|privacy| privacy.epsilon(cohort.round)),
            parties: Parties::of(efforts),
            scores: Map::new(),
        }
    }

    pub(super) fn add_scores(&mut self, split: Split, scores: Metrics) {
        self.scores.extend(
            scores
                .into_iter()
                .filter(|(_, value)| !value.is_nan())
                .map(|(name, value)| (format!("{}_{name}", split.name()), value.into())),
        );
    }

    /// Of each score, the mean over the clients, and that over the worst tenth of them.
    pub(super) fn add_client_scores(&mut self, whose: &str, clients: &[Metrics]) {
        for (summary, parts) in [("mean", 1), ("worst_tenth", 10)] {
            for (place, (name, _)) in clients.iter().take(1).flatten().enumerate() {
                // A client with no objects has no precision.
                let mut values =
                    Vec::from_iter(clients.iter().map(|scores| scores[place].1).filter(|value| !value.is_nan()));
                values.sort_by(|a, b| if lower_is_better(name) { b.total_cmp(a) } else { a.total_cmp(b) });
                values.truncate(values.len().div_ceil(parts));
                let mean = (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64);
                self.scores.extend(mean.map(|mean| (format!("{whose}_{name}_{summary}"), mean.into())));
            }
        }
    }
}
