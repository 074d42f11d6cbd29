//! The median and the trimmed mean of each coordinate (Yin et al., 2018, arXiv:1803.01498).

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::Aggregator;
use crate::compute::{mean_of_sorted, rows_of};

/// The median of each coordinate.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Median {
    /// Of an even count, take the lower middle value, as DeComFL does, and not the mean of the two.
    lower: bool,
}

impl Aggregator for Median {
    fn combine(&self, uplinks: &Tensor, _: usize) -> Tensor {
        let rows = rows_of(uplinks);
        let lower = (rows.len() - 1) / 2;
        mean_of_sorted(&rows, lower..if self.lower { lower } else { rows.len() / 2 } + 1)
    }
}

/// The mean of each coordinate, without as many of the least and of the greatest as there are attackers.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TrimmedMean {}

impl Aggregator for TrimmedMean {
    fn combine(&self, uplinks: &Tensor, attackers: usize) -> Tensor {
        let rows = rows_of(uplinks);
        mean_of_sorted(&rows, attackers..rows.len() - attackers)
    }
}
