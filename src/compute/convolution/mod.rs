//! Convolutions on a CPU, a few images at a time, so that all but the input and the result stays in cache.
//!
//! libtorch's own has no Winograd, is slow for few channels, and writes out what a pool then drops. Images are
//! `[clients, images, channels, height, width]`, and lie in memory with their channels last.

mod direct;
mod pool;
mod product;
mod tiles;
mod winograd;

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use self::direct::Direct;
use self::winograd::Winograd;
use super::host::has_own_kernels;
use super::host::{for_each_chunk, host_bytes, host_bytes_mut, host_slice, host_values};
use super::lanes::MOST_LANES;
use super::matmul::product;

/// With more values for each of its points, a kernel does not stay in cache, and libtorch's is faster.
const LARGEST_POINT: usize = 256 * 256;

/// How a kernel goes over an image.
#[derive(Clone, Copy, PartialEq)]
pub struct Sweep {
    pub stride: i64,
    pub padding: i64,
    /// Whether only the largest of each two by two square of the result is kept.
    pub pools: bool,
}

#[derive(Clone, Copy)]
struct Sizes {
    /// Height, width and channels. The output's are those before any pool.
    input: [usize; 3],
    output: [usize; 3],
    side: usize,
    stride: usize,
    padding: usize,
}

/// A way to multiply some images by a kernel, which is `[points, inputs, outputs]`.
trait Method: Sync {
    fn images_at_a_time(&self) -> usize {
        1
    }

    /// The lengths of two buffers, which start as zeros.
    fn scratch(&self) -> [usize; 2];

    /// `[1, points, taps]`, unless the points are the taps themselves.
    fn kernel_transform(&self) -> Option<Tensor> {
        None
    }

    fn forward(&self, images: &[f32], kernel: &[f32], bias: &[f32], output: &mut [f32], scratch: [&mut [f32]; 2]);

    fn backward(&self, images: &[f32], gradient: &[f32], targets: Gradients, scratch: [&mut [f32]; 2]);
}

struct Gradients<'a> {
    /// To add to.
    kernel: Option<&'a mut [f32]>,
    /// To write, with the kernel as `[points, outputs, inputs]`.
    input: Option<(&'a mut [f32], &'a [f32])>,
}

pub struct Convolver {
    sizes: Sizes,
    method: Box<dyn Method>,
    /// Contiguous, as `[clients, images, height, width, channels]`.
    images: Tensor,
    /// `[copies, outputs, inputs, side, side]`.
    weight: Tensor,
    /// Present with a pool.
    winners: Option<Tensor>,
    needs_input_gradient: bool,
}

impl Convolver {
    /// `None` where libtorch's own is the one to use.
    pub fn new(x: &Tensor, weight: &Tensor, Sweep { stride, padding, pools }: Sweep) -> Option<Self> {
        let size = |tensor: &Tensor, dimension: usize| tensor.size()[dimension] as usize;
        let (input, [outputs, side]) =
            ([3, 4, 2].map(|dimension| size(x, dimension)), [1, 3].map(|dimension| size(weight, dimension)));
        let has_lanes =
            outputs.is_multiple_of(MOST_LANES) && (input[2].is_multiple_of(MOST_LANES) || !x.requires_grad());
        if !has_own_kernels(x) || !has_lanes || input[2] * outputs > LARGEST_POINT {
            return None;
        }
        let (stride, padding) = (stride as usize, padding as usize);
        let [rows, columns] = [input[0], input[1]].map(|length| (length + 2 * padding - side) / stride + 1);
        let sizes = Sizes { input, output: [rows, columns, outputs], side, stride, padding };
        Some(Self {
            sizes,
            method: Winograd::new(sizes, size(x, 1))
                .map_or_else(|| Box::new(Direct::new(sizes)) as _, |own| Box::new(own) as _),
            images: x.detach().permute([0, 1, 3, 4, 2]).contiguous(),
            weight: weight.shallow_clone(),
            winners: pools.then(|| Tensor::from_slice::<u8>(&[])),
            needs_input_gradient: x.requires_grad(),
        })
    }

    /// `bias` is `[copies, outputs]`. [`Self::backward`] may follow only if it `remembers`.
    pub fn forward(&mut self, bias: Option<Tensor>, remembers: bool) -> Tensor {
        let (output @ [rows, columns, outputs], halving) = (self.sizes.output, 1 + usize::from(self.winners.is_some()));
        let shape =
            [&self.images.size()[..2], &[rows / halving, columns / halving, outputs].map(|size| size as i64)].concat();
        let mut y = Tensor::empty(&shape[..], (Kind::Float, Device::Cpu));
        let mut winners =
            Tensor::empty([if remembers && halving > 1 { y.numel() as i64 } else { 0 }], (Kind::Uint8, Device::Cpu));
        let (kernels, bias) = (
            self.kernels([0, 3, 4, 2, 1]),
            bias.map_or_else(|| y.new_zeros([outputs as i64], (Kind::Float, Device::Cpu)), |own| own.contiguous()),
        );
        let (method, images, parts) = (&*self.method, self.count(), self.parts());
        let (kernels, bias, values) = (
            Copies::of(&kernels, kernels.size()[0] as usize),
            Copies::of(&bias, bias.numel() / outputs),
            host_slice(&self.images),
        );
        let pieces = cut(host_values(&mut y), images, &parts).zip(cut(host_bytes_mut(&mut winners), images, &parts));
        for_each_chunk(&mut Vec::from_iter(parts.iter().zip(pieces)), 1, |_, job| {
            let ((client, own), (y, winners)) = &mut job[0];
            let (mut scratch, mut whole) = (method.scratch().map(|length| vec![0.0; length]), Vec::new());
            for some in chunks(own.len(), method.images_at_a_time()) {
                let (x, scratch) = (
                    &values[scaled(&some, own.start, values.len() / images)],
                    scratch.each_mut().map(|own| &mut own[..]),
                );
                let (place, (kernel, bias)) =
                    (scaled(&some, 0, y.len() / own.len()), (kernels.get(*client), bias.get(*client)));
                if halving == 1 {
                    method.forward(x, kernel, bias, &mut y[place], scratch);
                } else {
                    whole.resize(some.len() * rows * columns * outputs, 0.0);
                    method.forward(x, kernel, bias, &mut whole, scratch);
                    pool::pool(&whole, output, &mut y[place.clone()], winners.get_mut(place).unwrap_or_default());
                }
            }
        });
        self.winners.iter_mut().for_each(|own| *own = winners.shallow_clone());
        y.permute([0, 1, 4, 2, 3])
    }

    /// The gradient of the input, if it needed one, and that of each client's weight, if it `trains`.
    pub fn backward(&self, gradient: &Tensor, trains: bool) -> [Option<Tensor>; 2] {
        let (Sizes { input: [.., inputs], output, side, .. }, method) = (self.sizes, &*self.method);
        let (gradient, transform, parts) =
            (gradient.permute([0, 1, 3, 4, 2]).contiguous(), method.kernel_transform(), self.parts());
        let points = transform.as_ref().map_or(side * side, |own| own.size()[1] as usize);
        let sums = [parts.len(), points, if trains { inputs * output[2] } else { 0 }].map(|size| size as i64);
        let mut sums = Tensor::zeros(sums, (Kind::Float, Device::Cpu));
        let (mut of_input, kernels) = match self.needs_input_gradient {
            true => (self.images.empty_like(), self.kernels([0, 3, 4, 1, 2])),
            false => (Tensor::from_slice::<f32>(&[]), Tensor::from_slice(&[0.0_f32])),
        };
        let (images, kernels, needs_input) =
            (self.count(), Copies::of(&kernels, kernels.size()[0] as usize), self.needs_input_gradient);
        let (values, upstream, winners) =
            (host_slice(&self.images), host_slice(&gradient), self.winners.as_ref().map(host_bytes));
        let each_its_own = Vec::from_iter((0..parts.len()).map(|part| (0, part..part + 1)));
        let pieces = cut(host_values(&mut of_input), images, &parts).zip(cut(
            host_values(&mut sums),
            parts.len(),
            &each_its_own,
        ));
        for_each_chunk(&mut Vec::from_iter(parts.iter().zip(pieces)), 1, |_, job| {
            let ((client, own), (of_input, sum)) = &mut job[0];
            let (mut scratch, mut whole, each) =
                (method.scratch().map(|length| vec![0.0; length]), Vec::new(), values.len() / images);
            for some in chunks(own.len(), method.images_at_a_time()) {
                let place = scaled(&some, own.start, upstream.len() / images);
                let gradient = winners.map_or(&upstream[place.clone()], |winners| {
                    whole.resize(some.len() * output.iter().product::<usize>(), 0.0);
                    pool::unpool(&upstream[place.clone()], &winners[place], output, &mut whole);
                    &whole
                });
                let input = needs_input.then(|| (&mut of_input[scaled(&some, 0, each)], kernels.get(*client)));
                let targets = Gradients { kernel: trains.then_some(&mut **sum), input };
                method.backward(
                    &values[scaled(&some, own.start, each)],
                    gradient,
                    targets,
                    scratch.each_mut().map(|own| &mut own[..]),
                );
            }
        });
        let of_weight = trains.then(|| {
            let sums = sums
                .unflatten(0, [self.images.size()[0], -1])
                .unbind(1)
                .into_iter()
                .reduce(|mut sum, own| sum.g_add_(&own))
                .expect("there is a part");
            let of_taps = transform
                .map(|own| product(&own.transpose(1, 2).expand([sums.size()[0], -1, -1], false), &sums))
                .unwrap_or(sums);
            of_taps.unflatten(2, [inputs as i64, -1]).unflatten(1, [side as i64, -1]).permute([0, 4, 3, 1, 2])
        });
        [needs_input.then(|| of_input.permute([0, 1, 4, 2, 3])), of_weight]
    }

    /// `[copies, points, the two kinds of channels in this order]`.
    fn kernels(&self, order: [i64; 5]) -> Tensor {
        let taps = self.weight.permute(order).contiguous().flatten(3, 4).flatten(1, 2);
        self.method
            .kernel_transform()
            .map(|own| product(&own.expand([taps.size()[0], -1, -1], false), &taps))
            .unwrap_or(taps)
    }

    fn count(&self) -> usize {
        self.images.size()[..2].iter().product::<i64>() as usize
    }

    /// What threads take: a client, and a run of its images among all. Each client has as many.
    fn parts(&self) -> Vec<Part> {
        let (clients, threads) = (self.images.size()[0] as usize, tch::get_num_threads() as usize);
        let images = self.count() / clients;
        let each = if clients % threads == 0 { images } else { images.div_ceil(threads) };
        (0..clients)
            .flat_map(|client| chunks(images, each).map(move |own| (client, scaled(&own, client * images, 1))))
            .collect()
    }
}

type Part = (usize, Range<usize>);

/// A parameter's values for each client, or once for all.
#[derive(Clone, Copy)]
struct Copies<'a>(&'a [f32], usize);

impl<'a> Copies<'a> {
    fn of(tensor: &'a Tensor, copies: usize) -> Self {
        Self(host_slice(tensor), copies)
    }

    fn get(self, client: usize) -> &'a [f32] {
        &self.0[scaled(&(0..1), client % self.1, self.0.len() / self.1)]
    }
}

fn chunks(length: usize, each: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(each).map(move |start| start..length.min(start + each))
}

/// The values of some items, which are counted from the `first`.
fn scaled(items: &Range<usize>, first: usize, each: usize) -> Range<usize> {
    (first + items.start) * each..(first + items.end) * each
}

/// Each part's values, of a buffer that holds this many items.
fn cut<'a, T>(mut values: &'a mut [T], items: usize, parts: &'a [Part]) -> impl Iterator<Item = &'a mut [T]> {
    let each = values.len() / items;
    parts.iter().map(move |(_, own)| values.split_off_mut(..own.len() * each).expect("the parts fill the buffer"))
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::compute::backward;

    #[test]
    fn results_and_gradients_are_libtorchs_for_any_sizes() {
        let (mut random, mut by_winograd) = (rand_chacha::ChaCha8Rng::seed_from_u64(0), 0);
        for case in 0..60 {
            let mut any = |sizes: &[i64]| sizes[random.random_range(0..sizes.len())];
            let (clients, images, inputs, outputs, side) =
                (any(&[1, 2, 3]), any(&[1, 7, 12]), any(&[3, 16, 32]), any(&[16, 48]), any(&[1, 3, 3, 5]));
            let sweep = Sweep { stride: any(&[1, 1, 1, 2]), padding: any(&[0, side / 2]), pools: any(&[0, 1]) == 1 };
            let (size, copies) = ([clients, images, inputs, any(&[8, 13, 22]), any(&[9, 16])], any(&[1, clients]));
            let mut drawn = |size: &[i64]| {
                let count = size.iter().product::<i64>() as usize;
                crate::compute::random_vector(count, rand_distr::StandardNormal, &mut random).view(size)
            };
            let (x, weight, bias) = (
                drawn(&size).set_requires_grad(inputs > 3),
                drawn(&[copies, outputs, inputs, side, side]),
                drawn(&[copies, outputs]),
            );
            let mut convolver = Convolver::new(&x, &weight, sweep).unwrap();
            by_winograd += usize::from(convolver.method.kernel_transform().is_some());
            let y = convolver.forward(Some(bias.shallow_clone()), true);
            let gradient = drawn(&y.size());
            let [of_input, of_weight] = convolver.backward(&gradient, true);
            for client in 0..clients {
                let [x, weight] = [x.detach().get(client), weight.get(client % copies)]
                    .map(|own| own.to_kind(Kind::Double).set_requires_grad(true));
                let expected = x.conv2d(
                    &weight,
                    Some(bias.get(client % copies).to_kind(Kind::Double)),
                    sweep.stride,
                    sweep.padding,
                    1,
                    1,
                );
                let expected = if sweep.pools { expected.max_pool2d(2, 2, 0, 1, false) } else { expected };
                backward(&expected, &gradient.get(client).to_kind(Kind::Double));
                for (found, expected) in
                    [(Some(&y), expected), (of_input.as_ref(), x.grad()), (of_weight.as_ref(), weight.grad())]
                {
                    let gap = |found: &Tensor| {
                        ((found.get(client) - &expected).abs().max() / expected.abs().max()).double_value(&[])
                    };
                    assert!(found.map_or(inputs == 3, |found| gap(found) < 5e-6), "case {case}: {:?}", found.map(gap));
                }
            }
        }
        assert!(by_winograd > 5);
    }
}
