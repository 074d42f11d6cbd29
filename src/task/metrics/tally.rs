//! Sums over examples, which merge across batches, clients and ranks.

use serde::{Deserialize, Serialize};

use super::precision::Find;
use crate::task::Verdict;

/// Names without their split's prefix, and values.
pub type Metrics = Vec<(&'static str, f64)>;

/// Sums over examples, which merge across batches, clients and ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub examples: usize,
    loss: f64,
    scored: usize,
    correct: usize,
    predicted: usize,
    /// The sum over pairs.
    margin: Option<f64>,
    /// A task's own counts. What each number stands for is up to the task.
    counts: Vec<f64>,
    /// The objects that a detector found.
    pub(super) finds: Vec<Find>,
}

impl Tally {
    /// A target of `outputs` or more is a class that the model cannot score.
    pub(in crate::task) fn add_example(&mut self, targets: &[u32], verdict: &Verdict, outputs: usize) {
        self.examples += 1;
        let Verdict { losses, predictions, margin, .. } = *verdict;
        // A pair is right if its first sequence is ahead.
        let is_behind = margin.map(|margin| [u32::from(margin <= 0.0)]);
        let predictions = is_behind.as_ref().map_or(predictions, |predicted| predicted);
        self.margin = margin.map(|margin| self.margin.unwrap_or(0.0) + f64::from(margin));
        for (_, loss) in targets.iter().zip(losses).filter(|(target, _)| (**target as usize) < outputs) {
            self.loss += f64::from(*loss);
            self.scored += 1;
        }
        self.correct += targets.iter().zip(predictions).filter(|(target, predicted)| target == predicted).count();
        self.predicted += predictions.len();
    }

    /// Adds to one of the task's own counts.
    pub fn add(&mut self, number: usize, amount: f64) {
        self.counts.resize(self.counts.len().max(number + 1), 0.0);
        self.counts[number] += amount;
    }

    /// One of the task's own counts.
    pub fn get(&self, number: usize) -> f64 {
        self.counts.get(number).copied().unwrap_or(0.0)
    }

    /// The mean over positions.
    pub fn loss(&self) -> f64 {
        self.loss / self.scored as f64
    }

    /// The mean over pairs, if the task has them.
    pub fn margin(&self) -> Option<f64> {
        self.margin.map(|sum| sum / self.scored as f64)
    }

    /// The share of positions that were predicted right, if the task predicts.
    pub fn accuracy(&self) -> Option<f64> {
        (self.predicted > 0).then(|| self.correct as f64 / self.predicted as f64)
    }
}

impl<'a> std::iter::Sum<&'a Self> for Tally {
    fn sum<I: Iterator<Item = &'a Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |mut sum, tally| {
            sum.examples += tally.examples;
            sum.loss += tally.loss;
            sum.scored += tally.scored;
            sum.correct += tally.correct;
            sum.predicted += tally.predicted;
            sum.finds.extend(&tally.finds);
            sum.margin = [sum.margin, tally.margin].into_iter().flatten().reduce(|a, b| a + b);
            tally.counts.iter().enumerate().for_each(|(number, amount)| sum.add(number, *amount));
            sum
        })
    }
}

/// Zero where the denominator is, as scikit-learn and seqeval have it.
pub fn ratio(numerator: f64, denominator: f64) -> f64 {
    if denominator == 0.0 { 0.0 } else { numerator / denominator }
}
