//! Layers over `[clients, images, channels, height, width]`.
//!
//! libtorch sees the clients as groups of channels. Channels are last in memory, so moving between the two views is free.

use tch::Tensor;

use crate::compute::{Convolver, Param, Sweep, differentiable, has_own_kernels, multiply, tracked};
use crate::model::{Pass, Stage};

pub struct Convolution {
    pub weight: Param,
    pub bias: Option<Param>,
    pub sweep: Sweep,
}

impl Stage for Convolution {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let weight = tracked(pass.weights, self.weight);
        if has_own_kernels(x) && weight.size()[3] == 1 && self.sweep == (Sweep { stride: 1, padding: 0, pools: false })
        {
            return pointwise(x, &weight, self.bias.map(|bias| tracked(pass.weights, bias)));
        }
        let Some(mut convolver) = Convolver::new(x, &weight.detach(), self.sweep) else {
            let bias = self.bias.map(|bias| for_groups(&tracked(pass.weights, bias), x));
            let Sweep { stride, padding, pools } = self.sweep;
            let y = into_groups(x).conv2d(&for_groups(&weight, x), bias, stride, padding, 1, x.size()[0]);
            return from_groups(&if pools { y.max_pool2d(2, 2, 0, 1, false) } else { y }, x);
        };
        let [weight_target, bias_target] = [Some(self.weight), self.bias].map(|param| pass.weights.gradient(param?));
        let trains = weight_target.is_some() || bias_target.is_some();
        let y = convolver.forward(self.bias.map(|bias| pass.weights.value(bias)), trains || x.requires_grad());
        let backward = move |gradient: &Tensor| {
            let [of_input, of_weight] = convolver.backward(gradient, weight_target.is_some());
            weight_target.zip(of_weight).inspect(|(target, own)| target.add(own));
            bias_target.inspect(|target| target.add_row_sum(&gradient.permute([0, 1, 3, 4, 2]).flatten(1, 3)));
            of_input
        };
        differentiable(x, trains, |_| (y, backward))
    }
}

/// A kernel of one pixel is a matrix, and the pixels are rows.
fn pointwise(x: &Tensor, weight: &Tensor, bias: Option<Tensor>) -> Tensor {
    let (clients, images, channels, height, width) = x.size5().expect("images have five dimensions");
    let rows = x.permute([0, 1, 3, 4, 2]).reshape([weight.size()[0], -1, channels]);
    let y = multiply(&rows, &weight.flatten(2, 4).transpose(1, 2)).view([clients, images, height, width, -1]);
    bias.into_iter().fold(y, |y, bias| y + bias.unflatten(1, [1, 1, 1, -1])).permute([0, 1, 4, 2, 3])
}

/// To `[clients, images, features]`, in PyTorch's order.
pub struct Flatten;

impl Stage for Flatten {
    fn forward(&self, x: &Tensor, _: &Pass) -> Tensor {
        x.flatten(2, 4)
    }
}

/// The largest of each square of an odd side, which is centred on its pixel.
pub struct MaxPool {
    pub side: i64,
    pub stride: i64,
}

impl Stage for MaxPool {
    fn forward(&self, x: &Tensor, _: &Pass) -> Tensor {
        from_groups(&into_groups(x).max_pool2d(self.side, self.stride, self.side / 2, 1, false), x)
    }
}

/// To `[clients, images, channels]`.
pub struct MeanPool;

impl Stage for MeanPool {
    fn forward(&self, x: &Tensor, _: &Pass) -> Tensor {
        from_groups(&into_groups(x).adaptive_avg_pool2d([1, 1]), x).flatten(2, 4)
    }
}

/// Each pixel becomes a square of four.
pub fn doubled(x: &Tensor) -> Tensor {
    let (_, _, _, height, width) = x.size5().expect("images have five dimensions");
    from_groups(&into_groups(x).upsample_nearest2d([2 * height, 2 * width], None, None), x)
}

/// Their channels, one part's after another's.
pub fn joined(parts: &[Tensor]) -> Tensor {
    Tensor::cat(&Vec::from_iter(parts.iter().map(|part| part.permute([1, 3, 4, 0, 2]))), 4).permute([3, 0, 4, 1, 2])
}

/// The clients' copies of a parameter, end to end. A frozen one has one copy for the whole group of `x`.
pub(super) fn for_groups(copies: &Tensor, x: &Tensor) -> Tensor {
    copies.expand([&x.size()[..1], &copies.size()[1..]].concat(), false).flatten(0, 1)
}

pub(super) fn into_groups(x: &Tensor) -> Tensor {
    x.permute([1, 3, 4, 0, 2]).contiguous().flatten(3, 4).permute([0, 3, 1, 2])
}

/// `like` has the same clients.
pub(super) fn from_groups(y: &Tensor, like: &Tensor) -> Tensor {
    y.permute([0, 2, 3, 1]).unflatten(3, [like.size()[0], -1]).permute([3, 0, 4, 1, 2])
}

#[cfg(test)]
mod tests {
    use tch::kind::FLOAT_CPU;

    use super::*;
    use crate::compute::backward;

    #[test]
    fn a_kernel_of_one_pixel_gives_libtorchs_values_and_gradients_whether_clients_share_it_or_not() {
        for copies in [1, 2] {
            let inputs = [&[2, 3, 40, 4, 5][..], &[copies, 35, 40, 1, 1], &[copies, 35]];
            let inputs = inputs.map(|shape| Tensor::randn(shape, FLOAT_CPU));
            let gradient = Tensor::randn([2, 3, 35, 4, 5], FLOAT_CPU);
            let [own, plain] = [true, false].map(|is_own| {
                let [x, weight, bias] = &inputs.each_ref().map(|input| input.detach().set_requires_grad(true));
                let y = match is_own {
                    true => pointwise(x, weight, Some(bias.shallow_clone())),
                    false => from_groups(
                        &into_groups(x).conv2d(&for_groups(weight, x), Some(for_groups(bias, x)), 1, 0, 1, 2),
                        x,
                    ),
                };
                backward(&y, &gradient);
                Tensor::cat(&[y, x.grad(), weight.grad(), bias.grad()].map(|part| part.flatten(0, -1)), 0)
            });
            assert!(own.allclose(&plain, 1e-4, 1e-4, false), "{}", (own - plain).abs().max());
        }
    }
}
