//! FedBN (Li et al., 2021, arXiv:2102.07623): FedAvg, but each client keeps its own batch norms.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Algorithm;
use super::fedprox::FedProx;
use crate::compute::{Layout, Param};
use crate::federation::{Group, Trained};
use crate::settings::NonNegative;

/// Each client keeps its own batch norms.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FedBn {
    /// The strength of FedProx's pull.
    mu: NonNegative,
    /// Whether the norms' weights and biases are averaged after all, as in SiloBN.
    statistics_only: bool,
}

impl Algorithm for FedBn {
    fn train(&self, group: &mut Group) -> Result<Trained> {
        FedProx { mu: self.mu }.train(group)
    }

    fn private(&self, layout: &Layout) -> Result<Vec<Param>> {
        let module = |param| layout.spec(param).name.rsplit_once('.').map(|(module, _)| module);
        let all = || layout.iter().map(|(param, _)| param);
        let norms = HashSet::<&str>::from_iter(all().filter(|&param| layout.is_statistic(param)).filter_map(module));
        ensure!(!norms.is_empty(), "the model has no batch norm for clients to keep");
        let trains_in_norm =
            |param| layout.spec(param).trainable && module(param).is_some_and(|own| norms.contains(own));
        Ok(all()
            .filter(|&param| layout.is_statistic(param) || !self.statistics_only && trains_in_norm(param))
            .collect())
    }
}
