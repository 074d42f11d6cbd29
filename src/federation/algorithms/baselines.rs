//! Training with no federation, below and above which the others should land.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fedavg::FedAvg;
use crate::compute::Descent;
use crate::federation::{Algorithm, Group, Roster, Rows, Trained};

/// One client alone, which trains in each round as it would in a federation.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Local {
    /// Its id, from 0.
    client: usize,
}

impl Algorithm for Local {
    fn train(&self, group: &mut Group) -> Result<Trained> {
        FedAvg {}.train(group)
    }

    fn roster(&self) -> Roster {
        Roster::Only(self.client)
    }
}

/// Ordinary training on all clients' data: the optimizer carries on from round to round.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Central {}

impl Algorithm for Central {
    fn train(&self, group: &mut Group) -> Result<Trained> {
        let names = self.kept(&group.population.descent());
        let mut local = group.begin(if names.is_empty() { Rows::Touched } else { Rows::All });
        let mut buffers = local.buffers();
        for (name, buffer) in names.iter().zip(&mut buffers) {
            buffer.copy_(&group.recall(name)?);
        }
        local.earlier_steps = (group.round - 1) * group.population.rates(group.round, 0).len();
        let trained = local.descend(|step| step.take());
        names.iter().zip(&buffers).try_for_each(|(name, buffer)| group.remember(name, buffer))?;
        Ok(trained)
    }

    fn kept(&self, descent: &Descent) -> &'static [&'static str] {
        &["mean", "square"][..descent.buffers()]
    }

    fn roster(&self) -> Roster {
        Roster::Pooled
    }
}
