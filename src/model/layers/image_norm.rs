//! Batch norm (Ioffe and Szegedy, 2015) and group norm (Wu and He, 2018), with PyTorch's constants.

use tch::{Kind, Tensor};

use super::image::{for_groups, from_groups, into_groups};
use crate::compute::{Param, tracked, upload};
use crate::model::pass::{Pass, Stage, Training};

const EPSILON: f64 = 1e-5;
/// How far the running statistics move towards a batch's.
const MOMENTUM: f64 = 0.1;

pub struct ImageNorm {
    pub weight: Param,
    pub bias: Param,
    pub over: Over,
}

/// What a mean and a variance are taken over.
pub enum Over {
    /// Each of this many groups of an image's channels.
    Groups(i64),
    /// Each channel of a client's batch. Outside training, and if it `is_frozen`, the running ones stand in.
    Batch { running: [Param; 2], is_frozen: bool },
}

impl Stage for ImageNorm {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let (clients, images, _, height, width) = x.size5().expect("images have five dimensions");
        let affine = [self.weight, self.bias].map(|param| tracked(pass.weights, param));
        let (running, training) = match self.over {
            Over::Groups(groups) => {
                let [weight, bias] = affine.map(|copies| Some(for_groups(&copies, x)));
                return from_groups(&into_groups(x).group_norm(clients * groups, weight, bias, EPSILON, true), x);
            }
            Over::Batch { running, is_frozen } => {
                (running.map(|param| pass.weights.value(param)), pass.training.filter(|_| !is_frozen))
            }
        };
        let is_full = |&examples: &usize| examples as i64 == images && images * height * width > 1;
        let (y, moved) = match training {
            Some(Training { examples, .. }) if !examples.iter().all(is_full) => uneven(x, &affine, &running, examples),
            _ => {
                let [weight, bias] = affine.map(|copies| for_groups(&copies, x).to_kind(Kind::Float));
                let [mean, variance] =
                    running.each_ref().map(|copies| for_groups(copies, x).to_kind(Kind::Float).copy());
                let [weight, bias, own_mean, own_variance] = [&weight, &bias, &mean, &variance].map(Some);
                let y = into_groups(x).batch_norm(
                    weight,
                    bias,
                    own_mean,
                    own_variance,
                    training.is_some(),
                    MOMENTUM,
                    EPSILON,
                    true,
                );
                (from_groups(&y, x), [mean, variance])
            }
        };
        if training.is_some_and(|training| !training.is_repeat) {
            running.into_iter().zip(moved).for_each(|(mut own, moved)| own.copy_(&moved.view_as(&own)));
        }
        y
    }
}

/// For clients with fewer examples than rows. One with a single value for each channel has no variance, and is normalised
/// by its running statistics. It also gives those after the batch.
fn uneven(x: &Tensor, affine: &[Tensor; 2], running: &[Tensor; 2], examples: &[usize]) -> (Tensor, [Tensor; 2]) {
    let (clients, images, _, height, width) = x.size5().expect("images have five dimensions");
    let of_channels = |values: &Tensor| values.unflatten(1, [1, -1, 1, 1]);
    let examples = upload(&Vec::from_iter(examples.iter().map(|&own| own as f32)), &[clients, 1, 1, 1, 1], x.device());
    let count = &examples * (height * width);
    let rows = Tensor::arange(images, (Kind::Float, x.device())).view([1, -1, 1, 1, 1]);
    let (shares, has_variance) = (rows.lt_tensor(&examples) / count.clamp_min(1), count.gt(1));
    let average = |values: &Tensor, otherwise: &Tensor| {
        let sums = values.sum_dim_intlist([3, 4].as_slice(), true, Kind::Float) * &shares;
        sums.sum_dim_intlist(1, true, None).where_self(&has_variance, otherwise)
    };
    let [running_mean, running_variance] = running.each_ref().map(|own| of_channels(&own.copy()));
    let mean = average(x, &running_mean);
    let centred = x - &mean;
    let variance = average(&centred.square(), &running_variance);
    let y = of_channels(&affine[1]).addcmul(&centred, &((&variance + EPSILON).rsqrt() * of_channels(&affine[0])));
    let unbiased = variance.detach() * count.clamp_min(1) / (count - 1).clamp_min(1);
    (y.to_kind(x.kind()), [running_mean.lerp(&mean.detach(), MOMENTUM), running_variance.lerp(&unbiased, MOMENTUM)])
}
