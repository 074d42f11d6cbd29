use tch::Tensor;

use crate::compute::{Param, Weights, Write, differentiable, product, product_into};
use crate::model::{Pass, Stage};

/// The order of a stored weight's dimensions.
#[derive(Clone, Copy, PartialEq)]
pub enum Orientation {
    OutputsFirst,
    /// GPT-2's `Conv1D`.
    InputsFirst,
}

pub struct Linear {
    pub weight: Param,
    pub bias: Option<Param>,
    pub orientation: Orientation,
    pub low_rank: Option<LowRank>,
}

/// LoRA's addition to a linear layer.
pub struct LowRank {
    pub down: Param,
    pub up: Param,
    pub scale: f64,
}

impl Stage for Linear {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let y = affine(x, pass.weights, self.weight, self.bias, self.orientation);
        let Some(LowRank { down, up, scale }) = self.low_rank else { return y };
        let project = |x: &Tensor, weight| affine(x, pass.weights, weight, None, Orientation::OutputsFirst);
        y + project(&(project(x, down) * scale), up)
    }
}

fn affine(x: &Tensor, weights: &dyn Weights, weight: Param, bias: Option<Param>, orientation: Orientation) -> Tensor {
    let (clients, rows, inputs) = x.size3().expect("a linear layer's input is [clients, rows, inputs]");
    let matrix = match orientation {
        Orientation::OutputsFirst => weights.value(weight).transpose(1, 2),
        Orientation::InputsFirst => weights.value(weight),
    };
    // A weight that the group shares meets the rows of all its clients in one product.
    let (copies, _, outputs) = matrix.size3().expect("a linear layer's weight is [copies, inputs, outputs]");
    let (weight_target, bias_target) = (weights.gradient(weight), bias.and_then(|bias| weights.gradient(bias)));
    let passes_back = x.requires_grad();
    differentiable(x, weight_target.is_some() || bias_target.is_some(), |x| {
        let x = x.reshape([copies, -1, inputs]);
        let y = match bias {
            None => product(&x, &matrix),
            Some(bias) => {
                let y = weights.value(bias).unsqueeze(1).expand([-1, clients * rows / copies, -1], false).copy();
                product_into(&y, Write::Add, &x, &matrix);
                y
            }
        };
        // Only a weight's gradient needs the input, so a frozen layer does not keep it.
        let trained = weight_target.map(|target| (target, x));
        let backward = move |gradient: &Tensor| {
            let gradient = gradient.reshape([copies, -1, outputs]);
            match (trained, orientation) {
                (Some((target, x)), Orientation::OutputsFirst) => target.add_product(&gradient.transpose(1, 2), &x),
                (Some((target, x)), Orientation::InputsFirst) => target.add_product(&x.transpose(1, 2), &gradient),
                (None, _) => {}
            }
            if let Some(target) = bias_target {
                target.add_row_sum(&gradient);
            }
            passes_back.then(|| product(&gradient, &matrix.transpose(1, 2)).view([clients, rows, inputs]))
        };
        (y.view([clients, rows, outputs]), backward)
    })
}
