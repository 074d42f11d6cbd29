//! SGD and AdamW as PyTorch defines them, each one fused pass over a whole group's flat buffer.

use std::ops::Range;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::layout::{Layout, Spec};
use super::libtorch;
use crate::settings::{Fraction, Positive};

/// Gradients are squared and summed in blocks of this size, since one long fp32 sum loses digits.
const NORM_BLOCK: i64 = 16;

/// The `client.optimizer` choice.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Rule {
    /// Gradient descent, with `momentum` if that is set.
    Sgd {},
    /// Adam with decoupled weight decay.
    Adamw {
        /// Of the two moments.
        #[serde(default = "usual_betas")]
        betas: [Fraction; 2],
        /// Added to the root of the second moment.
        #[serde(default = "usual_epsilon")]
        epsilon: Positive,
    },
}

fn usual_betas() -> [Fraction; 2] {
    [Fraction(0.9), Fraction(0.999)]
}

fn usual_epsilon() -> Positive {
    Positive(1e-8)
}

impl Rule {
    pub fn adamw() -> Self {
        Self::Adamw { betas: usual_betas(), epsilon: usual_epsilon() }
    }
}

/// Everything that decides how a gradient moves the values.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Descent {
    pub rule: Rule,
    pub lr: f64,
    pub momentum: f64,
    /// Whether a step looks ahead along the momentum.
    pub nesterov: bool,
    pub weight_decay: f64,
    /// Whether biases and norms decay too.
    pub decays_vectors: bool,
    pub clip_norm: Option<f64>,
}

impl Descent {
    /// How many buffers of the values' size the optimizer keeps.
    pub fn buffers(&self) -> usize {
        match self.rule {
            Rule::Sgd {} => usize::from(self.momentum > 0.0),
            Rule::Adamw { .. } => 2,
        }
    }

    /// Whether a step only subtracts the gradient, times the rate.
    pub fn is_plain(&self) -> bool {
        self.buffers() == 0 && self.weight_decay == 0.0 && self.clip_norm.is_none()
    }

    /// Whether a value whose gradient is always zero stays where it is.
    pub fn leaves_unused_values(&self) -> bool {
        self.weight_decay == 0.0
    }
}

/// The optimizers of one group, which start afresh with it.
pub struct Optimizer {
    descent: Descent,
    /// If only matrices decay: where they are among the values.
    matrices: Option<Vec<Range<i64>>>,
    /// Each like the group's values: SGD's velocity, or AdamW's two moments.
    pub buffers: Vec<Tensor>,
}

impl Optimizer {
    pub fn new(descent: Descent, layout: &Layout, values: &Tensor) -> Self {
        let mut end = 0;
        let place = |(_, spec): (_, &Spec)| {
            end += spec.values();
            (spec.shape.len() > 1).then_some(end - spec.values()..end)
        };
        let matrices = layout.iter().filter(|(_, spec)| spec.trainable).filter_map(place);
        Self {
            descent,
            matrices: (!descent.decays_vectors && descent.weight_decay > 0.0).then(|| matrices.collect()),
            buffers: (0..descent.buffers()).map(|_| values.zeros_like()).collect(),
        }
    }

    /// Takes step `number`, from 0, for these `clients` of the group. Nothing is read back from the device.
    pub fn step(&self, clients: Range<usize>, [values, gradients]: [&Tensor; 2], lr: f64, number: usize) {
        let Descent { rule, momentum, nesterov, weight_decay, clip_norm, .. } = self.descent;
        let own = |buffer: &Tensor| buffer.slice(0, clients.start as i64, clients.end as i64, 1);
        let (values, gradients) = (&own(values), &own(gradients));
        if let Some(limit) = clip_norm {
            let norms = squared_norms(gradients).sqrt();
            drop(gradients.shallow_clone().g_mul_(&((norms + 1e-6).reciprocal() * limit).clamp_max(1.0)));
        }
        for place in self.matrices.iter().flatten() {
            let [values, gradients] = [values, gradients].map(|all| all.slice(1, place.start, place.end, 1));
            match rule {
                Rule::Sgd {} => libtorch::add_scaled(&gradients, &values, weight_decay),
                Rule::Adamw { .. } => drop(values.shallow_clone().g_mul_scalar_(1.0 - lr * weight_decay)),
            }
        }
        let weight_decay = if self.matrices.is_some() { 0.0 } else { weight_decay };
        let state: Vec<Tensor> = self.buffers.iter().map(own).collect();
        match rule {
            // On a GPU the fused kernel spreads a small model over too few blocks.
            Rule::Sgd {} if state.is_empty() && weight_decay == 0.0 => libtorch::add_scaled(values, gradients, -lr),
            Rule::Sgd {} => libtorch::sgd(values, gradients, state.first(), lr, momentum, weight_decay, nesterov),
            Rule::Adamw { betas, epsilon } => {
                let steps = Tensor::full([], number as f64 + 1.0, (Kind::Float, values.device()));
                let tensors = [values, gradients, &state[0], &state[1], &steps];
                libtorch::adamw(tensors, lr, betas.map(|beta| beta.0), weight_decay, epsilon.0);
            }
        }
    }
}

/// Of each client's gradient, `[clients, 1]`.
pub fn squared_norms(gradients: &Tensor) -> Tensor {
    let blocks = gradients.view([gradients.size()[0], -1, NORM_BLOCK]).norm_scalaropt_dim(2, [2], false);
    blocks.square().sum_dim_intlist(1, true, None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compute::download;

    const PLAIN: Descent = Descent {
        nesterov: false,
        rule: Rule::Sgd {},
        lr: 0.1,
        momentum: 0.0,
        weight_decay: 0.0,
        decays_vectors: true,
        clip_norm: None,
    };

    /// Starts two clients at one, gives them these constant gradients, and checks where two steps lead.
    fn check(descent: Descent, gradients: [f32; 2], expected: [f32; 2]) {
        let values = Tensor::ones([2, 16], tch::kind::FLOAT_CPU);
        let optimizer = Optimizer::new(descent, &Layout::default(), &values);
        for number in 0..2 {
            optimizer.step(
                0..2,
                [&values, &Tensor::from_slice(&gradients).unsqueeze(1).repeat([1, 16])],
                descent.lr,
                number,
            );
        }
        let reached = download::<f32>(&values.select(1, 0));
        assert!(
            reached.iter().zip(expected).all(|(reached, expected)| (reached - expected).abs() < 1e-6),
            "{reached:?}"
        );
    }

    #[test]
    fn sgd_follows_pytorch() {
        check(PLAIN, [1.0, -2.0], [0.8, 1.4]);
        // The velocity is g, then 1.5 g.
        check(Descent { momentum: 0.5, ..PLAIN }, [1.0, 0.0], [0.75, 1.0]);
        check(Descent { momentum: 0.5, nesterov: true, ..PLAIN }, [1.0, 0.0], [0.675, 1.0]);
        // Each step is w - 0.1 (g + w).
        check(Descent { weight_decay: 1.0, ..PLAIN }, [1.0, 0.0], [0.62, 0.81]);
    }

    #[test]
    fn adamw_takes_steps_of_the_rate_and_decays_apart_from_them() {
        check(Descent { rule: Rule::adamw(), ..PLAIN }, [5.0, 0.0], [0.8, 1.0]);
        check(Descent { rule: Rule::adamw(), weight_decay: 1.0, ..PLAIN }, [-5.0, 0.0], [1.0, 0.81]);
    }

    #[test]
    fn each_client_is_clipped_by_its_own_norm() {
        // The norms are 12 and 0.4.
        check(Descent { decays_vectors: true, clip_norm: Some(4.0), ..PLAIN }, [3.0, 0.1], [0.8, 0.98]);
    }
}
