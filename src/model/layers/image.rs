//! Layers over `[clients, images, channels, height, width]`.
//!
//! libtorch sees the clients as groups of channels. Channels are last in memory, so moving between the two views is free.

use tch::Tensor;

use crate::compute::{Param, tracked};
use crate::model::{Pass, Stage};

/// With a stride of one and no padding.
pub struct Convolution {
    pub weight: Param,
    pub bias: Param,
}

impl Stage for Convolution {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let clients = x.size()[0];
        let [weight, bias] = [self.weight, self.bias].map(|param| tracked(pass.weights, param).flatten(0, 1));
        as_channel_groups(x, |x| x.conv2d(&weight, Some(&bias), 1, 0, 1, clients))
    }
}

/// Keeps the largest of each two by two square.
pub struct MaxPool;

impl Stage for MaxPool {
    fn forward(&self, x: &Tensor, _: &Pass) -> Tensor {
        as_channel_groups(x, |x| x.max_pool2d(2, 2, 0, 1, false))
    }
}

/// To `[clients, images, features]`, in PyTorch's order.
pub struct Flatten;

impl Stage for Flatten {
    fn forward(&self, x: &Tensor, _: &Pass) -> Tensor {
        x.flatten(2, 4)
    }
}

fn as_channel_groups(x: &Tensor, operator: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
    let channels_last = x.permute([1, 3, 4, 0, 2]).contiguous().flatten(3, 4);
    let y = operator(&channels_last.permute([0, 3, 1, 2]));
    y.permute([0, 2, 3, 1]).unflatten(3, [x.size()[0], -1]).permute([3, 0, 4, 1, 2])
}
