//! A forward pass through stages that may be on several devices, and that may keep only their inputs.

use tch::Tensor;

use super::pass::{Pass, Stage};
use crate::compute::backward;

/// A backward pass goes through autograd as far as [`Self::output`], and [`Self::finish`] does the rest.
pub struct Trace<'a> {
    pub output: Tensor,
    /// The stages whose graphs were let go, each with its input.
    forgotten: Vec<(&'a dyn Stage, &'a Pass<'a>, Tensor)>,
}

impl<'a> Trace<'a> {
    /// With `forgets`, only one stage's activations exist at a time, and each stage is run again on the way back.
    pub fn new(stages: impl Iterator<Item = (&'a dyn Stage, &'a Pass<'a>)>, input: &Tensor, forgets: bool) -> Self {
        let mut trace = Self { output: input.shallow_clone(), forgotten: Vec::new() };
        for (stage, pass) in stages {
            let output = stage.forward(&trace.output.to(pass.device), pass);
            if forgets && output.requires_grad() {
                let input = std::mem::replace(&mut trace.output, output.detach().set_requires_grad(true));
                trace.forgotten.push((stage, pass, input));
            } else {
                trace.output = output;
            }
        }
        trace
    }

    pub fn finish(self) {
        let Self { mut output, forgotten } = self;
        for (stage, pass, input) in forgotten.into_iter().rev() {
            backward(&stage.forward(&input.to(pass.device), pass), &output.grad());
            output = input;
        }
    }
}
