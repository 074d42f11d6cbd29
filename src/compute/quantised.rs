//! Frozen weights in 8 or 4 bits. Each block of values has a scale, its largest magnitude, and each value a code for the
//! nearest level between -1 and 1.

use multiversion::multiversion;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use super::host::{for_each_chunk, host_bytes, host_slice, host_values, upload};

pub const BLOCK: usize = 64;
/// Blocks that one thread takes at a time.
const RUN: usize = 1024;

/// The levels of NormalFloat 4 (Dettmers et al., 2023, arXiv:2305.14314, appendix E).
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];
const INT8_STEPS: f32 = 127.0;

/// The `model.quantisation` setting.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Quantisation {
    /// Even levels
    Int8,
    /// Levels that suit normally distributed values
    Nf4,
}

impl Quantisation {
    /// Of one block.
    pub fn code_bytes(self) -> usize {
        match self {
            Self::Int8 => BLOCK,
            Self::Nf4 => BLOCK / 2,
        }
    }

    /// Writes a scale and codes for each block of `values`, the last of which may be short.
    pub fn encode(self, values: &[f32], scales: &mut [f32], codes: &mut [u8]) {
        for ((values, scale), codes) in values.chunks(BLOCK).zip(scales).zip(codes.chunks_mut(self.code_bytes())) {
            let mut block = [0.0; BLOCK];
            block[..values.len()].copy_from_slice(values);
            *scale = encode_block(self, &block, codes);
        }
    }
}

/// A byte of NF4 holds a value of the block's first half in its low bits, and one of the second half in its high bits.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
fn encode_block(quantisation: Quantisation, block: &[f32; BLOCK], codes: &mut [u8]) -> f32 {
    // The bits of magnitudes sort as the magnitudes do.
    let scale = f32::from_bits(block.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
    let shares = block.map(|value| value / scale.max(f32::MIN_POSITIVE));
    match quantisation {
        Quantisation::Int8 => {
            codes.copy_from_slice(&shares.map(|share| (share * INT8_STEPS).round_ties_even() as i8 as u8))
        }
        Quantisation::Nf4 => {
            let mut levels = [0_u32; BLOCK];
            for pair in NF4.windows(2) {
                let middle = (pair[0] + pair[1]) / 2.0;
                levels.iter_mut().zip(&shares).for_each(|(level, share)| *level += u32::from(*share > middle));
            }
            codes.iter_mut().zip(0..).for_each(|(code, at)| *code = (levels[at] | levels[at + BLOCK / 2] << 4) as u8);
        }
    }
    scale
}

pub struct Quantised {
    pub quantisation: Quantisation,
    pub shape: Vec<i64>,
    /// `[blocks]`.
    pub scales: Tensor,
    /// Bytes, on the same device.
    pub codes: Tensor,
}

impl Quantised {
    /// In fp32.
    pub fn restored(&self) -> Tensor {
        let blocks = if self.codes.device() == Device::Cpu { self.by_kernel() } else { self.by_operators() };
        blocks.view(-1).narrow(0, 0, self.shape.iter().product()).view(&self.shape[..])
    }

    fn by_operators(&self) -> Tensor {
        let (codes, scales) = (self.codes.view([self.scales.size()[0], -1]), self.scales.unsqueeze(1));
        match self.quantisation {
            Quantisation::Int8 => codes.view_dtype(Kind::Int8) * (scales / f64::from(INT8_STEPS)),
            Quantisation::Nf4 => {
                let places = Tensor::cat(&[codes.bitwise_and(15), codes.bitwise_right_shift_tensor_scalar(4)], 1);
                let levels = upload(&NF4, &[-1], codes.device()).index_select(0, &places.view(-1).to_kind(Kind::Int));
                levels.view_as(&places).g_mul_(&scales)
            }
        }
    }

    /// libtorch's look-up would take as long on a CPU as the product that follows it.
    fn by_kernel(&self) -> Tensor {
        let (quantisation, scales, codes) = (self.quantisation, host_slice(&self.scales), host_bytes(&self.codes));
        let mut values = Tensor::empty([(scales.len() * BLOCK) as i64], (Kind::Float, Device::Cpu));
        for_each_chunk(host_values(&mut values), RUN * BLOCK, |offset, values| {
            let first = offset / BLOCK;
            decode(quantisation, &scales[first..], &codes[first * quantisation.code_bytes()..], values);
        });
        values
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
fn decode(quantisation: Quantisation, scales: &[f32], codes: &[u8], values: &mut [f32]) {
    let blocks = values.as_chunks_mut::<BLOCK>().0.iter_mut().zip(scales);
    match quantisation {
        Quantisation::Int8 => {
            for ((block, scale), codes) in blocks.zip(codes.as_chunks::<BLOCK>().0) {
                *block = codes.map(|code| f32::from(code as i8) * (scale / INT8_STEPS));
            }
        }
        Quantisation::Nf4 => {
            for ((block, scale), codes) in blocks.zip(codes.as_chunks::<{ BLOCK / 2 }>().0) {
                let levels = NF4.map(|level| level * scale);
                for (at, code) in codes.iter().enumerate() {
                    (block[at], block[at + BLOCK / 2]) =
                        (levels[usize::from(code & 15)], levels[usize::from(code >> 4)]);
                }
            }
        }
    }
}

impl Clone for Quantised {
    fn clone(&self) -> Self {
        Self {
            shape: self.shape.clone(),
            scales: self.scales.shallow_clone(),
            codes: self.codes.shallow_clone(),
            ..*self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compute::download;

    #[test]
    fn each_value_goes_to_its_nearest_level_and_both_ways_of_restoring_agree() {
        // A block of zeros, a whole block and a short one.
        let values = Vec::from_iter((0..150).map(|at| if at < 64 { 0.0 } else { (at as f32 * 1.7).sin() * at as f32 }));
        let even = Vec::from_iter((-127..=127).map(|step| step as f32 / 127.0));
        for (quantisation, levels) in [(Quantisation::Int8, even), (Quantisation::Nf4, NF4.to_vec())] {
            let (mut scales, mut codes) = ([0.0; 3], vec![0; 3 * quantisation.code_bytes()]);
            quantisation.encode(&values, &mut scales, &mut codes);
            let [scales_tensor, codes] = [Tensor::from_slice(&scales), Tensor::from_slice(&codes)];
            let quantised = Quantised { quantisation, shape: vec![10, 15], scales: scales_tensor, codes };
            for (at, restored) in download::<f32>(&quantised.restored()).into_iter().enumerate() {
                let error = |value: f32| (value - values[at]).abs();
                let least = levels.iter().map(|level| error(level * scales[at / BLOCK])).fold(f32::MAX, f32::min);
                assert!(error(restored) <= least + 1e-4, "{quantisation:?}: {restored} for {}", values[at]);
            }
            assert!(quantised.by_operators().view(-1).allclose(&quantised.by_kernel(), 1e-6, 0.0, false));
        }
    }
}
