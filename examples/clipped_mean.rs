//! A new aggregator: the mean of the updates, after those that are longer than most have been shortened.
//!
//!     cargo run --release --example clipped_mean -- run experiments/demo.yaml --set aggregator=clipped_mean

use fedmpi::{Aggregator, Program, Tensor};
use serde::{Deserialize, Serialize};

/// These are the settings of `aggregator: {kind: clipped_mean, ...}`.
#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ClippedMean {
    /// An update may be this many times as long as the longest that is surely no longer than an honest one.
    slack: f64,
}

impl Default for ClippedMean {
    fn default() -> Self {
        Self { slack: 1.0 }
    }
}

impl Aggregator for ClippedMean {
    fn combine(&self, uplinks: &Tensor, attackers: usize) -> Tensor {
        let lengths = uplinks.norm_scalaropt_dim(2, [1], true);
        let (longest_first, _) = lengths.sort(0, true);
        let limit = longest_first.get(attackers as i64) * self.slack;
        (uplinks * (limit / lengths.clamp_min(1e-12)).clamp_max(1.0)).mean_dim(0, false, None)
    }
}

fn main() -> std::process::ExitCode {
    Program::default().aggregator::<ClippedMean>("clipped_mean").main()
}
