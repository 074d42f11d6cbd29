//! As many values side by side as the processor's vectors hold.

use std::ops::{Add, Mul, Sub};

use pulp::Simd;

/// Every processor's vectors divide this.
pub const MOST_LANES: usize = 16;

/// The compiler's own vectorising of arrays is too easily put off for long chains of arithmetic.
#[derive(Clone, Copy)]
pub struct Lanes<S: Simd>(pub S, pub S::f32s);

impl<S: Simd> Lanes<S> {
    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        Self(simd, simd.splat_f32s(0.0))
    }

    /// `self + scale * other`.
    #[inline(always)]
    pub fn plus(self, scale: f32, other: Self) -> Self {
        Self(self.0, self.0.mul_add_e_f32s(self.0.splat_f32s(scale), other.1, self.1))
    }
}

impl<S: Simd> Add for Lanes<S> {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0, self.0.add_f32s(self.1, other.1))
    }
}

impl<S: Simd> Sub for Lanes<S> {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self(self.0, self.0.sub_f32s(self.1, other.1))
    }
}

impl<S: Simd> Mul<f32> for Lanes<S> {
    type Output = Self;

    #[inline(always)]
    fn mul(self, scale: f32) -> Self {
        Self(self.0, self.0.mul_f32s(self.1, self.0.splat_f32s(scale)))
    }
}

/// The step of a matrix product: adds to each row of `sums` its own value times `factors`.
#[inline(always)]
pub fn add_outer_product<S: Simd, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[Lanes<S>; VECTORS]; ROWS],
    value: impl Fn(usize) -> f32,
    factors: [S::f32s; VECTORS],
) {
    for (row, sums) in sums.iter_mut().enumerate() {
        for (sum, factor) in sums.iter_mut().zip(factors) {
            *sum = sum.plus(value(row), Lanes(sum.0, factor));
        }
    }
}

/// `e^x` to fp32's precision, in arithmetic that vectorises. It is zero below -64, so that no later product is
/// subnormal, and it stops growing at 88.
#[inline(always)]
pub fn exponential(x: f32) -> f32 {
    /// Adding this leaves a number's nearest integer in its last bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// The first part has so few bits that its multiples are exact.
    const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    const SERIES: [f32; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let bounded = if x > 88.0 { 88.0 } else { x };
    let rounded = bounded.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let rest = LN_2_PARTS.iter().fold(bounded, |rest, part| (ROUNDER - rounded).mul_add(*part, rest));
    let series = SERIES[1..].iter().fold(SERIES[0], |sum, term| sum.mul_add(rest, *term));
    let power = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    if x < -64.0 { 0.0 } else { series * power }
}

/// In a fixed order, whatever the processor.
#[inline(always)]
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    let [(left, left_rest), (right, right_rest)] = [left.as_chunks::<MOST_LANES>(), right.as_chunks()];
    let mut lanes = [0.0_f32; MOST_LANES];
    for (left, right) in left.iter().zip(right) {
        lanes = std::array::from_fn(|lane| lanes[lane] + left[lane] * right[lane]);
    }
    let quarters: [f32; 4] =
        std::array::from_fn(|lane| (lanes[lane] + lanes[lane + 8]) + (lanes[lane + 4] + lanes[lane + 12]));
    let rest: f32 = left_rest.iter().zip(right_rest).map(|(left, right)| left * right).sum();
    (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]) + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exponential_is_right_to_the_last_bits_and_keeps_a_nan() {
        for x in (-64_000..88_000).map(|thousandths| thousandths as f32 / 1000.0) {
            assert!((f64::from(exponential(x)) / f64::from(x).exp() - 1.0).abs() < 2e-7, "{x}");
        }
        assert!(
            exponential(f32::NEG_INFINITY) == 0.0 && exponential(1e30).is_finite() && exponential(f32::NAN).is_nan()
        );
    }
}
