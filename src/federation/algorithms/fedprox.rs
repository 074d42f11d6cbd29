//! FedProx (Li et al., 2020, arXiv:1812.06127): a client also minimises `mu / 2 * |y - x|^2`, where `x` is the round's
//! model. With `mu = 0` this is FedAvg.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::federation::{Algorithm, Group, Rows, Trained};
use crate::settings::NonNegative;

/// FedAvg with a pull towards the round's model.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FedProx {
    /// The strength of the pull.
    pub mu: NonNegative,
}

impl Default for FedProx {
    fn default() -> Self {
        Self { mu: NonNegative(0.01) }
    }
}

impl Algorithm for FedProx {
    fn train(&self, group: &mut Group) -> Result<Trained> {
        let (local, NonNegative(mu)) = (group.begin(Rows::Touched), self.mu);
        let (values, start) = (local.values(), (mu > 0.0).then(|| local.values().copy()));
        Ok(local.descend(|step| {
            // The term's gradient, `mu (y - x)`, never enters the graph, and is zero at the first step.
            if let Some(start) = start.as_ref().filter(|_| step.number > 0) {
                step.add_to_gradient(&values, mu);
                step.add_to_gradient(start, -mu);
            }
            step.take();
        }))
    }
}
