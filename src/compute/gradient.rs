//! Hand-written backward functions, and the place where they leave a parameter's gradient.

use std::cell::Cell;
use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use super::libtorch;
use super::matmul::{Write, product, product_into};

/// Computes an output from `input` outside autograd, and joins the two through the backward function that `forward`
/// returns. That function gives the input's gradient if the input needs one, and adds to parameters' [`Gradient`]s.
/// It runs only if the input needs a gradient or `trains` is true.
pub fn differentiable<B>(input: &Tensor, trains: bool, forward: impl FnOnce(Tensor) -> (Tensor, B)) -> Tensor
where
    B: FnOnce(&Tensor) -> Option<Tensor> + 'static,
{
    thread_local! {
        /// Stands in for an input that needs no gradient, so that autograd still visits the function.
        static ANCHOR: Tensor = Tensor::zeros([], (Kind::Float, Device::Cpu)).set_requires_grad(true);
    }
    let (output, backward) = forward(input.detach());
    let backward = |gradient: &Tensor| [backward(gradient)];
    if input.requires_grad() {
        libtorch::attach_backward(output, [input], backward)
    } else if trains {
        ANCHOR.with(|anchor| libtorch::attach_backward(output, [anchor], backward))
    } else {
        output
    }
}

/// [`product`] within autograd, for factors `[..., m, k]` and `[..., k, n]` that are both activations.
pub fn multiply(left: &Tensor, right: &Tensor) -> Tensor {
    let (left_size, right_size) = (left.size(), right.size());
    let matrices = |tensor: &Tensor| tensor.flatten(0, -3);
    let (a, b) = (matrices(&left.detach()), matrices(&right.detach()));
    let output = product(&a, &b).unflatten(0, &left_size[..left_size.len() - 2]);
    let needs = [left, right].map(Tensor::requires_grad);
    libtorch::attach_backward(output, [left, right], move |gradient| {
        let gradient = matrices(gradient);
        [
            needs[0].then(|| product(&gradient, &b.transpose(1, 2)).view(&left_size[..])),
            needs[1].then(|| product(&a.transpose(1, 2), &gradient).view(&right_size[..])),
        ]
    })
}

/// One parameter's slice of the flat gradient, `[clients, ...]`.
///
/// Layers write here directly, which spares autograd's copies. The first write of a step overwrites, so the buffer is
/// never cleared.
pub struct Gradient {
    target: Tensor,
    written: Rc<Cell<bool>>,
}

impl Gradient {
    pub(super) fn new(target: Tensor) -> Self {
        Self { target, written: Rc::default() }
    }

    pub fn add(&self, gradient: &Tensor) {
        self.next_write().apply(&self.target, gradient);
    }

    pub fn add_product(&self, left: &Tensor, right: &Tensor) {
        product_into(&self.target, self.next_write(), left, right);
    }

    /// Adds the sum of the rows of `[clients, rows, width]`.
    pub fn add_row_sum(&self, rows: &Tensor) {
        self.add(&rows.sum_dim_intlist(1, false, Kind::Float));
    }

    /// The step's sum so far, for a caller that adds to part of it in place.
    pub fn sum(&self) -> Tensor {
        let mut target = self.target.shallow_clone();
        match self.next_write() {
            Write::Replace => target.zero_(),
            Write::Add => target,
        }
    }

    /// Ends a step: a gradient that nothing wrote becomes zero, and the next write overwrites.
    pub(super) fn settle(&self) {
        drop(self.sum());
        self.written.set(false);
    }

    fn next_write(&self) -> Write {
        if self.written.replace(true) { Write::Add } else { Write::Replace }
    }
}

impl Clone for Gradient {
    fn clone(&self) -> Self {
        Self { target: self.target.shallow_clone(), written: Rc::clone(&self.written) }
    }
}
