//! Steps of a transformer's block that libtorch takes in many passes over a CPU's memory, each in one pass here.

use multiversion::multiversion;
use tch::Tensor;

use super::gradient::differentiable;
use super::host::{for_each_chunk, has_own_kernels, host_slice, host_values};
use super::lanes::{dot, exponential};
use super::libtorch::attach_backward;

/// About as many values as a thread takes at a time.
const RUN: usize = 1 << 14;

/// `silu(gate) * up`.
pub fn gated_silu(gate: &Tensor, up: &Tensor) -> Tensor {
    if !has_own_kernels(gate) {
        return gate.silu() * up;
    }
    let inputs = [gate, up].map(|input| input.detach().contiguous());
    let [output] = by_runs(inputs.each_ref(), 1, gate_values);
    attach_backward(output, [gate, up], move |gradient| {
        let ([gate, up], gradient) = (&inputs, &gradient.contiguous());
        by_runs([gate, up, gradient], 1, gate_slopes).map(Some)
    })
}

/// Over the last dimension.
pub fn rms_norm(x: &Tensor, weight: Option<Tensor>, epsilon: f64) -> Tensor {
    let width = *x.size().last().expect("features have a dimension");
    if !has_own_kernels(x) {
        return x.rms_norm([width], weight, epsilon);
    }
    if let Some(weight) = weight.as_ref().filter(|weight| weight.requires_grad()) {
        return rms_norm(x, None, epsilon) * weight;
    }
    let (width, epsilon) = (width as usize, epsilon as f32);
    let weight = weight.map_or_else(|| vec![1.0; width], |weight| host_slice(&weight).to_vec());
    differentiable(x, false, |x| {
        let x = x.contiguous();
        let [output] = by_runs([&x], width, |[x], [output]| normalise(x, &weight, epsilon, output));
        let backward = move |gradient: &Tensor| {
            let slopes = |runs: [&[f32]; 2], [output]: [&mut [f32]; 1]| norm_slopes(runs, &weight, epsilon, output);
            let [gradient] = by_runs([&x, &gradient.contiguous()], width, slopes);
            Some(gradient)
        };
        (output, backward)
    })
}

/// Turns each pair of a head's features, which are half a head apart. `x` is `[clients, rows, heads * 2 * pairs]`, and
/// the angles' cosines and sines are `[clients, rows, 1, pairs]`. A `sense` of -1 turns them back.
pub fn turn_pairs(x: &Tensor, [cos, sin]: &[Tensor; 2], sense: f32) -> Tensor {
    let (clients, rows, _, pairs) = cos.size4().expect("angles have four dimensions");
    if !has_own_kernels(x) {
        let (halves, leading) = (x.reshape([clients, rows, -1, 2, pairs]), i64::from(sense < 0.0));
        let turned = &halves * cos.unsqueeze(3);
        drop(turned.select(3, leading).addcmul_(&halves.select(3, 1 - leading), &-sin));
        drop(turned.select(3, 1 - leading).addcmul_(&halves.select(3, leading), sin));
        return turned.reshape([clients, rows, -1]).to_kind(x.kind());
    }
    let (x, width, pairs) = (x.contiguous(), x.size()[2] as usize, pairs as usize);
    let (mut output, [x, cos, sin]) = (x.empty_like(), [&x, cos, sin].map(host_slice));
    for_each_chunk(host_values(&mut output), RUN.next_multiple_of(width), |start, run| {
        for (output, row) in run.chunks_mut(width).zip(start / width..) {
            turn_row(&x[row * width..], [cos, sin].map(|all| &all[row * pairs..][..pairs]), sense, output);
        }
    });
    output
}

/// Tensors like the inputs, which `fill` writes from the same runs of theirs. A run is whole rows of this `width`.
fn by_runs<const N: usize, const M: usize>(
    inputs: [&Tensor; N],
    width: usize,
    fill: impl Fn([&[f32]; N], [&mut [f32]; M]) + Sync,
) -> [Tensor; M] {
    let (mut outputs, inputs) = ([(); M].map(|()| inputs[0].empty_like()), inputs.map(host_slice));
    let length = RUN.next_multiple_of(width);
    let mut runs = outputs.each_mut().map(|output| host_values(output).chunks_mut(length));
    let mut runs =
        Vec::from_iter((0..runs[0].len()).map(|_| runs.each_mut().map(|own| own.next().unwrap_or_default())));
    for_each_chunk(&mut runs, 1, |number, own| {
        let own = own[0].each_mut().map(|run| &mut **run);
        fill(inputs.map(|input| &input[number * length..][..own[0].len()]), own)
    });
    outputs
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn gate_values(inputs: [&[f32]; 2], outputs: [&mut [f32]; 1]) {
    for ((output, gate), up) in outputs[0].iter_mut().zip(inputs[0]).zip(inputs[1]) {
        *output = gate / (1.0 + exponential(-gate)) * up;
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn gate_slopes(inputs: [&[f32]; 3], outputs: [&mut [f32]; 2]) {
    let ([gates, ups, gradients], [of_gates, of_ups]) = (inputs, outputs);
    for ((of_gate, of_up), ((gate, up), gradient)) in
        of_gates.iter_mut().zip(of_ups).zip(gates.iter().zip(ups).zip(gradients))
    {
        let sigmoid = 1.0 / (1.0 + exponential(-gate));
        *of_up = gradient * sigmoid * gate;
        *of_gate = gradient * sigmoid * up * (1.0 + gate * (1.0 - sigmoid));
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn turn_row(x: &[f32], angles: [&[f32]; 2], sense: f32, output: &mut [f32]) {
    let pairs = angles[0].len();
    for (head, output) in x.chunks(2 * pairs).zip(output.chunks_mut(2 * pairs)) {
        let ((firsts, seconds), outputs) = (head.split_at(pairs), output.split_at_mut(pairs));
        let inputs = firsts.iter().zip(seconds).zip(angles[0].iter().zip(angles[1]));
        for (outputs, ((first, second), (cos, sin))) in outputs.0.iter_mut().zip(outputs.1).zip(inputs) {
            (*outputs.0, *outputs.1) = (first * cos - second * sin * sense, second * cos + first * sin * sense);
        }
    }
}

#[inline(always)]
fn inverse_rms(row: &[f32], epsilon: f32) -> f32 {
    (dot(row, row) / row.len() as f32 + epsilon).sqrt().recip()
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn normalise(x: &[f32], weight: &[f32], epsilon: f32, output: &mut [f32]) {
    for (x, output) in x.chunks(weight.len()).zip(output.chunks_mut(weight.len())) {
        let scale = inverse_rms(x, epsilon);
        output.iter_mut().zip(x).zip(weight).for_each(|((output, x), weight)| *output = x * scale * weight);
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn norm_slopes(inputs: [&[f32]; 2], weight: &[f32], epsilon: f32, output: &mut [f32]) {
    let [x, gradient] = inputs.map(|input| input.chunks(weight.len()));
    for ((x, gradient), output) in x.zip(gradient).zip(output.chunks_mut(weight.len())) {
        let scale = inverse_rms(x, epsilon);
        output
            .iter_mut()
            .zip(gradient)
            .zip(weight)
            .for_each(|((output, gradient), weight)| *output = gradient * weight);
        let along = dot(output, x) * scale * scale / weight.len() as f32;
        output.iter_mut().zip(x).for_each(|(output, x)| *output = scale * (*output - along * x));
    }
}

#[cfg(test)]
mod tests {
    use tch::Kind;

    use super::*;
    use crate::compute::backward;

    /// In fp64, the same calls go to libtorch.
    #[test]
    fn values_and_gradients_equal_libtorchs() {
        let [x, up, gradient] = [(); 3].map(|()| Tensor::randn([2, 300, 37], tch::kind::FLOAT_CPU) * 5);
        for trains in [false, true] {
            let [own, plain] = [Kind::Float, Kind::Double].map(|kind| {
                let [x, up] = [&x, &up].map(|input| input.to_kind(kind).detach().set_requires_grad(true));
                let weight = gradient.get(0).get(0).to_kind(kind).detach().set_requires_grad(trains);
                let output = rms_norm(&gated_silu(&x, &up), Some(weight), 0.1);
                backward(&output, &gradient.to_kind(kind));
                Tensor::stack(&[output, x.grad(), up.grad()], 0).to_kind(Kind::Double)
            });
            assert!(own.allclose(&plain, 1e-3, 1e-4, false), "{}", (own - plain).abs().max());
        }
    }

    #[test]
    fn pairs_turn_as_in_libtorch_and_turn_back() {
        let [x, angles] = [&[2, 300, 66][..], &[2, 300, 1, 11]].map(|shape| Tensor::randn(shape, tch::kind::FLOAT_CPU));
        let angles = &[angles.cos(), angles.sin()];
        for sense in [1.0, -1.0] {
            let [own, plain] = [Kind::Float, Kind::Double].map(|kind| turn_pairs(&x.to_kind(kind), angles, sense));
            assert!(own.allclose(&plain.to_kind(Kind::Float), 1e-5, 1e-6, false));
            assert!(turn_pairs(&own, angles, -sense).allclose(&x, 1e-5, 1e-5, false));
        }
    }
}
