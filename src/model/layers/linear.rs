use tch::Tensor;

use super::embedding::rows_of;
use crate::compute::{
    Dropout, Param, Weights, Write, differentiable, multiply, product, product_into, tracked, upload,
};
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
    /// With the dropout on its input.
    pub addition: Option<(Addition, Option<Dropout>)>,
}

/// What an adapter does to a layer.
#[derive(Clone, Copy)]
pub enum Addition {
    LowRank(LowRank),
    /// A factor for each input, or for each output.
    ScaledInputs(Param),
    ScaledOutputs(Param),
}

#[derive(Clone, Copy)]
pub struct LowRank {
    pub down: Param,
    pub up: Param,
    pub scale: f64,
}

impl LowRank {
    /// From what `down` gave to what is added to the layer's output.
    pub(super) fn widen(self, narrow: &Tensor, weights: &dyn Weights) -> Tensor {
        affine(&(narrow * self.scale), weights, self.up, None, Orientation::OutputsFirst)
    }
}

impl Stage for Linear {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let own = |x: &Tensor| affine(x, pass.weights, self.weight, self.bias, self.orientation);
        let scaled = |x: &Tensor, factors: &Param| x * tracked(pass.weights, *factors).flatten(1, 2).unsqueeze(1);
        match &self.addition {
            None => own(x),
            Some((Addition::LowRank(factors), dropout)) => {
                let narrow =
                    affine(&dropout.forward(x, pass), pass.weights, factors.down, None, Orientation::OutputsFirst);
                own(x) + factors.widen(&narrow, pass.weights)
            }
            Some((Addition::ScaledInputs(factors), _)) => own(&scaled(x, factors)),
            Some((Addition::ScaledOutputs(factors), _)) => scaled(&own(x), factors),
        }
    }
}

/// Some outputs of a layer that has no bias and is stored outputs first.
pub struct ChosenOutputs(pub Linear, pub Vec<i64>);

impl Stage for ChosenOutputs {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let (Self(layer, outputs), clients) = (self, x.size()[0]);
        let outputs = upload(outputs, &[-1], x.device());
        if layer.addition.is_some() {
            return layer.forward(x, pass).index_select(2, &outputs);
        }
        multiply(x, &rows_of(layer.weight, &outputs.repeat([clients, 1]), pass.weights).transpose(1, 2))
    }
}

fn affine(x: &Tensor, weights: &dyn Weights, weight: Param, bias: Option<Param>, orientation: Orientation) -> Tensor {
    let (clients, rows, inputs) = x.size3().expect("a linear layer's input is [clients, rows, inputs]");
    let kept = weights.weight(weight);
    let dense = move || match orientation {
        Orientation::OutputsFirst => kept.dense().transpose(1, 2),
        Orientation::InputsFirst => kept.dense(),
    };
    let matrix = dense();
    // A weight that the group shares meets the rows of all its clients in one product.
    let (copies, _, outputs) = matrix.size3().expect("a linear layer's weight is [copies, inputs, outputs]");
    let (weight_target, bias_target) = (weights.gradient(weight), bias.and_then(|bias| weights.gradient(bias)));
    let passes_back = x.requires_grad();
    differentiable(x, weight_target.is_some() || bias_target.is_some(), |x| {
        let x = x.reshape([copies, -1, inputs]);
        let y = match bias {
            None => product(&x, &matrix),
            Some(bias) => {
                let y = weights
                    .value(bias)
                    .unsqueeze(1)
                    .expand([clients, rows, -1], false)
                    .copy()
                    .view([copies, -1, outputs]);
                product_into(&y, Write::Add, &x, &matrix);
                y
            }
        };
        // Only a weight's gradient needs the input, so a frozen layer does not keep it.
        let trained = weight_target.map(|target| (target, x));
        let backward = move |gradient: &Tensor| {
            bias_target.inspect(|target| target.add_row_sum(gradient));
            let gradient = gradient.reshape([copies, -1, outputs]);
            match (trained, orientation) {
                (Some((target, x)), Orientation::OutputsFirst) => target.add_product(&gradient.transpose(1, 2), &x),
                (Some((target, x)), Orientation::InputsFirst) => target.add_product(&x.transpose(1, 2), &gradient),
                (None, _) => {}
            }
            passes_back.then(|| product(&gradient, &dense().transpose(1, 2)).view([clients, rows, inputs]))
        };
        (y.view([clients, rows, outputs]), backward)
    })
}
