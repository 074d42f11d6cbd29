//! FedAvg (McMahan et al., 2017, arXiv:1602.05629): the model moves by the clients' mean change.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::federation::{Algorithm, Group, Rows, Trained};

/// The model moves by the clients' mean change.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FedAvg {}

impl Algorithm for FedAvg {
    fn train(&self, group: &mut Group) -> Result<Trained> {
        Ok(group.begin(Rows::Touched).descend(|step| step.take()))
    }
}
