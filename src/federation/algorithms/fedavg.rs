//! FedAvg (McMahan et al., 2017, arXiv:1602.05629): the model moves by the clients' mean change, weighted by examples.

use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::{Algorithm, Traffic};
use crate::federation::Group;
use crate::task::Tally;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FedAvg {}

impl Algorithm for FedAvg {
    fn weight(&self, examples: usize) -> f64 {
        examples as f64
    }

    fn train(&self, group: &Group, downlink: &Tensor, sum: &Tensor) -> Vec<Tally> {
        let (replicas, tallies) = group.descend(downlink);
        replicas.add_changes(&group.shares(), sum);
        tallies
    }

    fn apply(&self, values: &Tensor, mean: &Tensor) -> Tensor {
        values + mean
    }

    fn traffic(&self, values: usize) -> Traffic {
        let bytes = values * size_of::<f32>();
        Traffic { up: bytes, down: bytes }
    }
}
