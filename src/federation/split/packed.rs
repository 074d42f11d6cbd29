//! Activations or their gradient as bytes: as they are, or in a few bits a value.

use std::fmt;

use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use crate::compute::{host_bytes, host_slice, host_values};

/// Of `[1, rows, width]`.
#[derive(Serialize, Deserialize)]
pub struct Packed {
    rows: usize,
    width: usize,
    form: Form,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Form {
    /// In the model's precision.
    Exact,
    /// For each row its least and greatest value in fp32, and then this many bits a value, for even levels between them.
    Levels(u8),
    /// One bit a value, for zeros and ones.
    Bits,
}

impl Packed {
    pub fn new(tensor: &Tensor, form: Form) -> Self {
        let (tensor, mut bytes) = (tensor.detach().to(Device::Cpu).contiguous(), Vec::new());
        let (rows, width) = (tensor.size()[1] as usize, tensor.size()[2] as usize);
        match form {
            Form::Exact => bytes = host_bytes(&tensor).to_vec(),
            Form::Bits => {
                pack(host_slice(&tensor.to_kind(Kind::Float)).iter().map(|&value| value as i8), 1, &mut bytes)
            }
            Form::Levels(bits) => {
                for row in host_slice(&tensor.to_kind(Kind::Float)).chunks(width) {
                    let (least, most) = row
                        .iter()
                        .fold((f32::MAX, f32::MIN), |(least, most), &value| (least.min(value), most.max(value)));
                    // An overflow must arrive as one.
                    let least = if row.iter().all(|value| value.is_finite()) { least } else { f32::NAN };
                    let per_value = 1.0 / spacing(least, most, bits).max(f32::MIN_POSITIVE);
                    bytes.extend([least, most].map(f32::to_le_bytes).as_flattened());
                    pack(
                        row.iter().map(|value| (((value - least) * per_value + 0.5) as i32 - middle(bits)) as i8),
                        bits,
                        &mut bytes,
                    );
                }
            }
        }
        Self { rows, width, form, bytes }
    }

    pub fn unpack(&self, kind: Kind, device: Device) -> Tensor {
        let shape = [1, self.rows as i64, self.width as i64];
        let decoded = |fill: &dyn Fn(&mut [f32])| {
            let mut tensor = Tensor::empty(shape, (Kind::Float, Device::Cpu));
            fill(host_values(&mut tensor));
            tensor
        };
        let tensor = match self.form {
            Form::Exact => Tensor::from_data_size(&self.bytes, &shape, kind),
            Form::Bits => decoded(&|values| {
                values.iter_mut().zip(unpack(&self.bytes, 1)).for_each(|(value, code)| *value = f32::from(code != 0))
            }),
            Form::Levels(bits) => decoded(&|values| {
                for (row, bytes) in values.chunks_mut(self.width).zip(self.bytes.chunks(self.bytes.len() / self.rows)) {
                    let [least, most] = [0, 1].map(|end| f32::from_le_bytes(bytes.as_chunks().0[end]));
                    let (codes, spacing) = (unpack(&bytes[2 * size_of::<f32>()..], bits), spacing(least, most, bits));
                    row.iter_mut()
                        .zip(codes)
                        .for_each(|(value, code)| *value = least + (i32::from(code) + middle(bits)) as f32 * spacing);
                }
            }),
        };
        tensor.to_device_(device, kind, false, false)
    }
}

impl fmt::Debug for Packed {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} x {} {:?} in {} bytes", self.rows, self.width, self.form, self.bytes.len())
    }
}

fn spacing(least: f32, most: f32, bits: u8) -> f32 {
    (most - least) / ((1 << bits) - 1) as f32
}

fn middle(bits: u8) -> i32 {
    1 << (bits - 1)
}

/// In two's complement, the highest bit first, with zeros up to a whole byte.
fn pack(codes: impl Iterator<Item = i8>, bits: u8, bytes: &mut Vec<u8>) {
    let (mut waiting, mut count) = (0_u32, 0);
    for code in codes {
        (waiting, count) = (waiting << bits | code as u32 & ((1 << bits) - 1), count + bits);
        if count >= 8 {
            count -= 8;
            bytes.push((waiting >> count) as u8);
        }
    }
    bytes.extend((count > 0).then(|| (waiting << (8 - count)) as u8));
}

fn unpack(bytes: &[u8], bits: u8) -> impl Iterator<Item = i8> {
    (0..bytes.len() * 8).step_by(bits.into()).map(move |at| {
        let pair = i16::from_be_bytes([bytes[at / 8], bytes.get(at / 8 + 1).copied().unwrap_or(0)]);
        (pair << (at % 8) >> (16 - bits)) as i8
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_are_packed_as_in_mindspores_example() {
        let (codes, mut bytes) = ([3, -4, 3, -2, 3, -2, -4, 0, 1, 3], Vec::new());
        pack(codes.into_iter(), 3, &mut bytes);
        assert_eq!(bytes, [113, -25, -96, 44].map(|byte: i8| byte as u8));
        assert!(unpack(&bytes, 3).take(10).eq(codes));
    }

    #[test]
    fn a_value_is_within_half_a_level_of_its_own_row_and_an_overflow_survives() {
        let rows = Tensor::from_slice2(&[[-3.0_f32, 0.1, 5.0, 1.7, -2.2], [0.0; 5], [1e-3, 2e-3, 0.0, 4e-3, 3.1e-3]])
            .unsqueeze(0);
        for bits in 1..=8 {
            let packed = Packed::new(&rows, Form::Levels(bits));
            let errors = (packed.unpack(Kind::Float, Device::Cpu) - &rows).abs().amax([2], false).view(-1);
            let halves = Tensor::from_slice(&[8.0_f32, 0.0, 4e-3]) * (0.501 / f64::from((1 << bits) - 1));
            assert_eq!(errors.le_tensor(&halves).all().int64_value(&[]), 1, "{bits}");
            assert_eq!(packed.bytes.len(), 3 * (8 + (5 * bits as usize).div_ceil(8)));
        }
        let overflowed = Packed::new(&(&rows * f64::INFINITY), Form::Levels(4)).unpack(Kind::Float, Device::Cpu);
        assert_eq!(overflowed.isfinite().any().int64_value(&[]), 0);
    }
}
