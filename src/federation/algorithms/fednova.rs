//! FedNova (Wang et al., 2020, arXiv:2007.07481): each client's change is divided by the weight that its gradients have
//! in it, so that a client counts no more for taking more steps. If all those weights are equal, this is FedAvg, or
//! FedProx given `mu`.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::fedprox::FedProx;
use crate::compute::{Descent, Rule};
use crate::federation::{Algorithm, Cohort, Group, Guarantee, Member, Population, Trained};
use crate::settings::NonNegative;

/// A client counts no more for taking more steps.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FedNova {
    /// The strength of FedProx's pull.
    mu: NonNegative,
}

impl Algorithm for FedNova {
    fn train(&self, group: &mut Group) -> Result<Trained> {
        let (mut trained, Group { population, round, .. }) = (FedProx { mu: self.mu }.train(group)?, &*group);
        trained
            .changes
            .scale(&group.column(|client| 1.0 / self.weight(population.descent(), &population.rates(*round, client))));
        Ok(trained)
    }

    fn conclude(&self, aggregate: Tensor, cohort: &Cohort, population: &Population) -> Tensor {
        let weight =
            |member: &Member| self.weight(population.descent(), &population.rates(cohort.round, member.client));
        aggregate * cohort.members.iter().map(|member| f64::from(member.share) * weight(member)).sum::<f64>()
    }

    fn breaks(&self, guarantee: Guarantee) -> Option<&'static str> {
        (guarantee == Guarantee::Privacy)
            .then_some("its server scales the sum by the cohort's step counts, which get no noise")
    }

    fn check(&self, population: &Population) -> Result<()> {
        population.require_rates()
    }
}

impl FedNova {
    /// The paper's `a`, times the rate: how far a gradient that is always one would move a value. The paper has none
    /// for Adam, for which it is the sum of the rates.
    fn weight(&self, descent: Descent, rates: &[f64]) -> f64 {
        let pull = if descent.rule == (Rule::Sgd {}) { self.mu.0 } else { 0.0 };
        let step = |(moved, velocity): (f64, f64), rate: &f64| {
            let gradient = 1.0 - pull * moved;
            let velocity = descent.momentum * velocity + gradient;
            (moved + rate * if descent.nesterov { gradient + descent.momentum * velocity } else { velocity }, velocity)
        };
        rates.iter().fold((0.0, 0.0), step).0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_equal_the_papers_closed_forms() {
        let weight = |mu, momentum| {
            let descent = Descent {
                nesterov: false,
                rule: Rule::Sgd {},
                lr: 0.1,
                momentum,
                weight_decay: 0.0,
                decays_vectors: true,
                clip_norm: None,
            };
            FedNova { mu: NonNegative(mu) }.weight(descent, &[0.1; 7]) / 0.1
        };
        assert!((weight(0.0, 0.0) - 7.0).abs() < 1e-12);
        assert!((weight(0.0, 0.9) - (7.0 - 0.9 * (1.0 - 0.9_f64.powi(7)) / 0.1) / 0.1).abs() < 1e-12);
        assert!((weight(2.0, 0.0) - (1.0 - 0.8_f64.powi(7)) / 0.2).abs() < 1e-12);
    }
}
