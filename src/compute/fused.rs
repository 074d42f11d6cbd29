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
    let output = by_runs(inputs.each_ref(), 1, gate_values);
    attach_backward(output, [gate, up], move |gradient| {
        let ([gate, up], gradient) = (&inputs, &gradient.contiguous());
        [by_runs([gate, up, gradient], 1, gate_slopes), by_runs([gate, gradient], 1, gate_values)].map(Some)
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
        let output = by_runs([&x], width, |[x], output| normalise(x, &weight, epsilon, output));
        let backward = move |gradient: &Tensor| {
            Some(by_runs([&x, &gradient.contiguous()], width, |runs, output| {
                norm_slopes(runs, &weight, epsilon, output)
            }))
        };
        (output, backward)
    })
}

/// A tensor like the inputs, which `fill` writes from the same runs of theirs. A run is whole rows of this `width`.
fn by_runs<const N: usize>(
    inputs: [&Tensor; N],
    width: usize,
    fill: impl Fn([&[f32]; N], &mut [f32]) + Sync,
) -> Tensor {
    let (mut output, inputs) = (inputs[0].empty_like(), inputs.map(host_slice));
    for_each_chunk(host_values(&mut output), RUN.next_multiple_of(width), |start, run| {
        fill(inputs.map(|input| &input[start..][..run.len()]), run)
    });
    output
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn gate_values(inputs: [&[f32]; 2], output: &mut [f32]) {
    for ((output, gate), up) in output.iter_mut().zip(inputs[0]).zip(inputs[1]) {
        *output = gate / (1.0 + exponential(-gate)) * up;
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn gate_slopes(inputs: [&[f32]; 3], output: &mut [f32]) {
    for (((output, gate), up), gradient) in output.iter_mut().zip(inputs[0]).zip(inputs[1]).zip(inputs[2]) {
        let sigmoid = 1.0 / (1.0 + exponential(-gate));
        *output = gradient * up * sigmoid * (1.0 + gate * (1.0 - sigmoid));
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
}
