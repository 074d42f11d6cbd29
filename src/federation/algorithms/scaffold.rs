//! SCAFFOLD (Karimireddy et al., 2020, arXiv:1910.06378, option II): each client's steps are corrected by how its own
//! control variate `c_i` differs from `c`, the mean of all clients'. With one client, or in the first round, this is FedAvg.
//!
//! The correction follows the optimizer's step, as in OpenFedLLM. For plain SGD that is the paper's rule. For momentum and
//! AdamW it keeps the variates in the unit of the steps that they are estimated from.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::compute::{Descent, Rule};
use crate::federation::{Algorithm, Group, Population, Rows, Trained, Weighting};

const CONTROL: &str = "control";

/// Steps are corrected by control variates.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Scaffold {}

impl Algorithm for Scaffold {
    fn train(&self, group: &mut Group) -> Result<Trained> {
        let (mut own, Group { population, round, .. }) = (group.recall(CONTROL)?, &*group);
        let correction = group.shared(CONTROL) - &own;
        let mut trained = group.begin(Rows::All).descend(|step| {
            step.take();
            step.add_to_values(&correction, -step.rate);
        });
        // `c_i` becomes `c_i - c - change / (sum of the rates)`.
        let per_rate = group.column(|client| 1.0 / population.rates(*round, client).iter().sum::<f64>());
        let decrease = group.shared(CONTROL).addcmul_out(&correction, trained.changes.dense(), &per_rate);
        group.add_to_shared(CONTROL, &decrease, -1.0 / population.count() as f64);
        own -= decrease;
        group.remember(CONTROL, &own)?;
        Ok(trained)
    }

    fn shared(&self) -> &'static [&'static str] {
        &[CONTROL]
    }

    fn kept(&self, _: &Descent) -> &'static [&'static str] {
        &[CONTROL]
    }

    /// The paper's, and with AdamW OpenFedLLM's.
    fn weighting(&self, descent: &Descent) -> Weighting {
        if descent.rule == (Rule::Sgd {}) { Weighting::Equal } else { Weighting::Examples }
    }

    fn check(&self, population: &Population) -> Result<()> {
        population.require_rates()
    }
}
