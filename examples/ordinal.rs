//! A new task: classes that have an order, such as ratings, where a near miss is better than a far one.
//!
//!     cargo run --release --example ordinal -- run experiments/demo.yaml --set task=ordinal

use fedmpi::tch::{Kind, Reduction};
use fedmpi::{
    Classes, Classification, DataSettings, Dataset, Example, Head, Metrics, Program, Result, Seed, Start, Tally,
    Tensor, Trainer, Verdict,
};
use serde::{Deserialize, Serialize};

/// The number of our one count in a tally.
const DISTANCE: usize = 0;

/// These are the settings of `task: {kind: ordinal, ...}`.
#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Ordinal {
    /// On the expected distance from the right class, which is added to the cross-entropy.
    weight: f64,
}

impl Default for Ordinal {
    fn default() -> Self {
        Self { weight: 0.5 }
    }
}

impl Trainer for Ordinal {
    /// The files are those of classification, and `data.labels` gives the order.
    fn prepare(&self, data: &mut DataSettings, model: &Start, seed: Seed) -> Result<Dataset> {
        Classification {}.prepare(data, model, seed)
    }

    fn head(&self, dataset: &Dataset) -> Head {
        Head::Example(dataset.classes.predictable().to_vec())
    }

    fn loss(&self, scores: &Tensor, targets: &Tensor) -> Tensor {
        let classes = Tensor::arange(scores.size()[1], (Kind::Float, scores.device()));
        let distances = (classes - targets.unsqueeze(1)).abs();
        let expected = (scores.softmax(1, None) * distances).sum_dim_intlist(1, false, None);
        scores.cross_entropy_loss(targets, None::<Tensor>, Reduction::None, -100, 0.0) + expected * self.weight
    }

    fn count(&self, example: &Example, verdict: &Verdict, _: &Classes, tally: &mut Tally) {
        tally.add(DISTANCE, example.targets[0].abs_diff(verdict.predictions[0]).into());
    }

    fn metrics(&self, tally: &Tally, _: &Classes) -> Metrics {
        vec![
            ("absolute_error", tally.get(DISTANCE) / tally.examples as f64),
            ("accuracy", tally.accuracy().unwrap_or_default()),
        ]
    }
}

fn main() -> std::process::ExitCode {
    Program::default().task::<Ordinal>("ordinal").main()
}
