//! Sixteen values side by side. Within a function that is compiled for a processor's vectors, each operation is one or two
//! instructions.

use std::ops::{Add, Mul, Sub};

pub const LANES: usize = 16;

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Lanes(pub [f32; LANES]);

// SAFETY: it is nothing but its floats.
unsafe impl bytemuck::Zeroable for Lanes {}
unsafe impl bytemuck::Pod for Lanes {}

impl Lanes {
    pub const ZERO: Self = Self([0.0; LANES]);

    /// `self + scale * other`, rounded once.
    #[inline(always)]
    pub fn plus(self, scale: f32, other: Self) -> Self {
        self.with(
            other,
            #[inline(always)]
            |own, other| scale.mul_add(other, own),
        )
    }

    #[inline(always)]
    pub fn with(mut self, other: Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        for lane in 0..LANES {
            self.0[lane] = combine(self.0[lane], other.0[lane]);
        }
        self
    }
}

impl Add for Lanes {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.with(other, f32::add)
    }
}

impl Sub for Lanes {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self.with(other, f32::sub)
    }
}

impl Mul<f32> for Lanes {
    type Output = Self;

    #[inline(always)]
    fn mul(self, scale: f32) -> Self {
        self.with(Self([scale; LANES]), f32::mul)
    }
}

pub fn lanes(values: &[f32]) -> &[Lanes] {
    bytemuck::cast_slice(values)
}

pub fn lanes_mut(values: &mut [f32]) -> &mut [Lanes] {
    bytemuck::cast_slice_mut(values)
}
