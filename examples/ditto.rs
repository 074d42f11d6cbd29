//! A new algorithm: Ditto (Li et al., 2021, arXiv:2012.04221). The global model is FedAvg's. Beside it each client trains a
//! model of its own, which is pulled towards the global one.
//!
//!     cargo run --release --example ditto -- run experiments/demo.yaml --set algorithm=ditto --set client.validation=20%

use fedmpi::{Algorithm, Descent, Group, Program, Result, Rows, Tensor, Trained};
use serde::{Deserialize, Serialize};

const OWN_MODEL: &str = "personal";

/// These are the settings of `algorithm: {kind: ditto, ...}`.
#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Ditto {
    /// The strength of the pull. With zero, each client goes on alone from the model that it first met.
    lambda: f64,
}

impl Default for Ditto {
    fn default() -> Self {
        Self { lambda: 0.1 }
    }
}

impl Algorithm for Ditto {
    /// A tensor of values has a row for each client of the group.
    fn train(&self, group: &mut Group) -> Result<Trained> {
        let personal = group.begin(Rows::All);
        let mut values = personal.values();
        let global = values.copy();
        values.copy_(&group.recall_or(OWN_MODEL, Tensor::copy)?);
        let mut trained = personal.descend(|step| {
            step.add_to_gradient(&(&values - &global), self.lambda);
            step.take();
        });
        // Changes count from the global model, wherever the training began.
        group.remember(OWN_MODEL, &(global + trained.changes.dense()))?;

        Ok(group.begin(Rows::Touched).descend(|step| step.take()))
    }

    /// What is named here is saved with each checkpoint, and follows its client to any rank.
    fn kept(&self, _: &Descent) -> &'static [&'static str] {
        &[OWN_MODEL]
    }

    fn personal(&self) -> Option<&'static str> {
        Some(OWN_MODEL)
    }
}

fn main() -> std::process::ExitCode {
    Program::default().algorithm::<Ditto>("ditto").main()
}
