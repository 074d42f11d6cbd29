//! Layers over `[clients, images, channels, height, width]`.
//!
//! libtorch sees the clients as groups of channels. Channels are last in memory, so moving between the two views is free.

use tch::{Device, Kind, Tensor};

use crate::compute::{LANES, Param, differentiable, max_pool, pooled_convolution_backward, tracked};
use crate::model::{Pass, Stage};

/// With a stride of one.
pub struct Convolution {
    pub weight: Param,
    pub bias: Param,
    pub padding: i64,
}

impl Stage for Convolution {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let [weight, bias] = [self.weight, self.bias].map(|param| tracked(pass.weights, param));
        from_groups(&convolve(x, &weight, &bias, self.padding), x)
    }
}

/// A convolution, and then the largest of each two by two square.
pub struct PooledConvolution(pub Convolution);

impl Stage for PooledConvolution {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let Convolution { weight, bias, padding } = self.0;
        let has_kernels = (x.device(), x.kind()) == (Device::Cpu, Kind::Float);
        let is_sparse_faster = has_kernels && padding == 0 && (x.size()[2] as usize).is_multiple_of(LANES);
        let targets = pass.weights.gradient(weight).zip(pass.weights.gradient(bias)).filter(|_| is_sparse_faster);
        let Some((weight_target, bias_target)) = targets else {
            let y = into_groups(&self.0.forward(x, pass));
            return from_groups(
                &if has_kernels && !y.requires_grad() { max_pool(&y) } else { y.max_pool2d(2, 2, 0, 1, false) },
                x,
            );
        };
        differentiable(x, true, |x| {
            let [weight, bias] = [weight, bias].map(|param| pass.weights.value(param));
            let (y, winners) = convolve(&x, &weight, &bias, 0).max_pool2d_with_indices(2, 2, 0, 1, false);
            let [y, winners] = [y, winners].map(|pooled| from_groups(&pooled, &x));
            let backward = move |gradient: &Tensor| {
                let of_client = |client| {
                    let [x, weight, gradient, winners] = [&x, &weight, gradient, &winners].map(|all| all.get(client));
                    pooled_convolution_backward(&x, &weight, &gradient, &winners).into()
                };
                let (inputs, weights): (Vec<Tensor>, Vec<Tensor>) = (0..x.size()[0]).map(of_client).unzip();
                weight_target.add(&stacked(&weights));
                bias_target.add(&gradient.sum_dim_intlist([1, 3, 4].as_slice(), false, None));
                Some(stacked(&inputs))
            };
            (y, backward)
        })
    }
}

/// To `[clients, images, features]`, in PyTorch's order.
pub struct Flatten;

impl Stage for Flatten {
    fn forward(&self, x: &Tensor, _: &Pass) -> Tensor {
        x.flatten(2, 4)
    }
}

/// Gives libtorch's view.
fn convolve(x: &Tensor, weight: &Tensor, bias: &Tensor, padding: i64) -> Tensor {
    let clients = x.size()[0];
    // A frozen weight has one copy for the whole group.
    let [weight, bias] =
        [weight, bias].map(|copies| copies.expand([&[clients], &copies.size()[1..]].concat(), false).flatten(0, 1));
    into_groups(x).conv2d(&weight, Some(bias), 1, padding, 1, clients)
}

fn into_groups(x: &Tensor) -> Tensor {
    x.permute([1, 3, 4, 0, 2]).contiguous().flatten(3, 4).permute([0, 3, 1, 2])
}

/// `like` has the same clients.
fn from_groups(y: &Tensor, like: &Tensor) -> Tensor {
    y.permute([0, 2, 3, 1]).unflatten(3, [like.size()[0], -1]).permute([3, 0, 4, 1, 2])
}

/// Without a copy, for a group of one.
fn stacked(clients: &[Tensor]) -> Tensor {
    if let [only] = clients { only.unsqueeze(0) } else { Tensor::stack(clients, 0) }
}
