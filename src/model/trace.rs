//! A forward pass through stages that may be on several devices, and that may keep only their inputs.

use tch::Tensor;

use super::pass::{Pass, Stage};
use crate::compute::backward;

/// A stage, with the pass on its device.
pub type Placed<'a> = (&'a dyn Stage, &'a Pass<'a>);

/// A backward pass goes through autograd as far as [`Self::output`], and [`Self::finish`] does the rest.
pub struct Trace {
    pub output: Tensor,
    /// The inputs of the last stages, whose graphs were let go.
    inputs: Vec<Tensor>,
}

impl Trace {
    /// With `forgets`, only one stage's activations exist at a time, and each stage is run again on the way back.
    pub fn new(stages: &[Placed], input: &Tensor, forgets: bool) -> Self {
        let mut trace = Self { output: input.shallow_clone(), inputs: Vec::new() };
        for (stage, pass) in stages {
            let output = stage.forward(&trace.output.to(pass.device), pass);
            if forgets && output.requires_grad() {
                trace.inputs.push(std::mem::replace(&mut trace.output, output.detach().set_requires_grad(true)));
            } else {
                trace.output = output;
            }
        }
        trace
    }

    /// `stages` are those of the forward pass.
    pub fn finish(self, stages: &[Placed]) {
        let Self { mut output, inputs } = self;
        for ((stage, pass), input) in stages.iter().rev().zip(inputs.into_iter().rev()) {
            backward(&stage.forward(&input.to(pass.device), &pass.repeated()), &output.grad());
            output = input;
        }
    }
}
