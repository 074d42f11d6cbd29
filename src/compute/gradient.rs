//! Hand-written backward functions, and the place where they leave a parameter's gradient.

use std::cell::RefCell;
use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use super::host::has_own_kernels;
use super::libtorch;
use super::matmul::{Write, product, product_into};

/// How many times as large as its factors a product must be, to be put off.
const THINNESS: usize = 4;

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
    so_far: Rc<RefCell<SoFar>>,
}

#[derive(Default)]
enum SoFar {
    #[default]
    Nothing,
    /// A product that is much larger than its factors. Plain SGD adds it straight to the values, and so saves writing
    /// and reading it.
    Factors([Tensor; 2]),
    Written,
}

impl Gradient {
    pub(super) fn new(target: Tensor) -> Self {
        Self { target, so_far: Rc::default() }
    }

    pub fn add(&self, gradient: &Tensor) {
        self.next_write().apply(&self.target, gradient);
    }

    /// The factors must not be written to until the step ends.
    pub fn add_product(&self, left: &Tensor, right: &Tensor) {
        let is_thin = has_own_kernels(left) && THINNESS * (left.numel() + right.numel()) <= self.target.numel();
        match self.next_write() {
            Write::Replace if is_thin => *self.so_far.borrow_mut() = SoFar::Factors([left, right].map(Tensor::detach)),
            write => product_into(&self.target, write, left, right),
        }
    }

    /// Adds the sum of the rows of `[clients, rows, width]`.
    pub fn add_row_sum(&self, rows: &Tensor) {
        self.add(&rows.sum_dim_intlist(1, false, Kind::Float));
    }

    /// The step's sum so far, to read or to add to in place.
    pub fn sum(&self) -> Tensor {
        let mut target = self.target.shallow_clone();
        match self.next_write() {
            Write::Replace => target.zero_(),
            Write::Add => target,
        }
    }

    /// Of the step's sum, if that is one product which is not computed yet.
    pub(super) fn factors(&self) -> Option<[Tensor; 2]> {
        match &*self.so_far.borrow() {
            SoFar::Factors(factors) => Some(factors.each_ref().map(Tensor::shallow_clone)),
            _ => None,
        }
    }

    /// For each client.
    pub(super) fn values(&self) -> i64 {
        self.target.size()[1..].iter().product()
    }

    /// Makes the next write overwrite.
    pub(super) fn restart(&self) {
        self.so_far.take();
    }

    fn next_write(&self) -> Write {
        match self.so_far.replace(SoFar::Written) {
            SoFar::Nothing => return Write::Replace,
            SoFar::Factors([left, right]) => product_into(&self.target, Write::Replace, &left, &right),
            SoFar::Written => {}
        }
        Write::Add
    }
}

impl Clone for Gradient {
    fn clone(&self) -> Self {
        Self { target: self.target.shallow_clone(), so_far: Rc::clone(&self.so_far) }
    }
}
