//! Dropout whose mask is the same in any group, on any rank and on any device.
//!
//! Each row (a token or an image) has a random odd key that is new at every step, and each column of each dropout site
//! has a fixed one. An element is dropped when the two keys' product, modulo 2^32, falls below a threshold. Multiplying
//! by an odd number permutes the odd numbers, so the elements along any row or column are independent and uniform.

use std::cell::RefCell;

use tch::{Device, Kind, Tensor};

use super::gradient::differentiable;
use super::host::{host_bytes, upload};
use super::random::mix;

/// The key of an example's `row`th token, from the key that the example drew for this step.
pub fn row_key(example_key: u64, row: usize) -> i32 {
    mix(example_key, row as u64) as i32 | 1
}

/// One dropout site of a model.
pub struct Dropout {
    rate: f64,
    site: u64,
    column_keys: RefCell<Option<Tensor>>,
}

impl Dropout {
    /// `site` must differ among a model's dropouts.
    pub fn new(rate: f64, site: usize) -> Self {
        Self { rate, site: mix(0, site as u64), column_keys: RefCell::default() }
    }

    /// Drops elements of `[..., rows, columns]`, given the rows' keys as `[..., rows, 1]`.
    pub fn features(&self, x: &Tensor, row_keys: &Tensor) -> Tensor {
        let columns = *x.size().last().expect("features have a dimension");
        self.masked(x, row_keys, &self.column_keys(columns, x.device()))
    }

    /// Drops elements of `[sequences, heads, queries, keys]`, given the queries' keys as `[sequences, 1, queries, 1]`.
    pub fn attention(&self, x: &Tensor, row_keys: &Tensor) -> Tensor {
        let (_, heads, _, keys) = x.size4().expect("attention weights have four dimensions");
        // Heads vary fastest, so that a column's key does not depend on how far the sequences were padded.
        let columns = self.column_keys(keys * heads, x.device()).view([keys, heads]).tr().contiguous();
        self.masked(x, row_keys, &columns.unsqueeze(1))
    }

    /// The mask of [`Self::attention`] in host memory, for sequences of up to `columns` keys times heads.
    pub(super) fn of_attention(&self, row_keys: &Tensor, columns: usize) -> Mask {
        let keys = |tensor: &Tensor| bytemuck::cast_slice(host_bytes(&tensor.contiguous())).to_vec();
        let (rows, columns) = (keys(row_keys), keys(&self.column_keys(columns as i64, Device::Cpu)));
        Mask { rows, columns, threshold: self.threshold(), scale: self.scale() as f32 }
    }

    fn scale(&self) -> f64 {
        1.0 / (1.0 - self.rate)
    }

    fn threshold(&self) -> i32 {
        ((self.rate * 2f64.powi(32)) as i64 + i64::from(i32::MIN)) as i32
    }

    fn masked(&self, x: &Tensor, row_keys: &Tensor, column_keys: &Tensor) -> Tensor {
        let mask = (row_keys * column_keys).ge_(i64::from(self.threshold())).to_kind(Kind::Float) * self.scale();
        let apply = move |x: &Tensor| (x * &mask).to_kind(x.kind());
        differentiable(x, false, |x| (apply(&x), move |gradient: &Tensor| Some(apply(gradient))))
    }

    fn column_keys(&self, count: i64, device: Device) -> Tensor {
        let mut cached = self.column_keys.borrow_mut();
        cached.take_if(|keys| keys.size()[0] < count || keys.device() != device);
        let make = || {
            let keys: Vec<i32> = (0..count as usize).map(|column| row_key(self.site, column)).collect();
            upload(&keys, &[count], device)
        };
        cached.get_or_insert_with(make).narrow(0, 0, count)
    }
}

/// The keys of rows and of columns.
pub(super) struct Mask {
    pub rows: Vec<i32>,
    pub columns: Vec<i32>,
    threshold: i32,
    scale: f32,
}

impl Mask {
    #[inline(always)]
    pub fn factor(&self, row_key: i32, column_key: i32) -> f32 {
        if row_key.wrapping_mul(column_key) >= self.threshold { self.scale } else { 0.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(site: usize, example_key: u64) -> Tensor {
        let keys: Vec<i32> = (0..1000).map(|row| row_key(example_key, row)).collect();
        let ones = Tensor::ones([1000, 1000], tch::kind::FLOAT_CPU);
        Dropout::new(0.25, site).features(&ones, &upload(&keys, &[-1, 1], Device::Cpu))
    }

    fn mean(tensor: &Tensor) -> f64 {
        tensor.mean(Kind::Double).double_value(&[])
    }

    #[test]
    fn it_drops_the_given_share_and_keeps_the_mean() {
        assert!((mean(&mask(0, 1).eq(0.0)) - 0.25).abs() < 0.002);
        assert!((mean(&mask(0, 1)) - 1.0).abs() < 0.003);
    }

    #[test]
    fn sites_steps_and_rows_are_uncorrelated() {
        let centred = |site, key| (mask(site, key) - 1.0) * 3f64.sqrt();
        let first = centred(0, 1);
        assert!(mean(&(&first * centred(1, 1))).abs() < 0.005);
        assert!(mean(&(&first * centred(0, 2))).abs() < 0.005);
        // Between independent rows of n columns, the correlation has variance 1 / n.
        let correlations = (first.matmul(&first.tr()) / 1000.0).fill_diagonal_(0.0, false);
        assert!((mean(&correlations.square()) * 1000.0 - 1.0).abs() < 0.02);
    }
}
