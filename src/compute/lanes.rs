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
