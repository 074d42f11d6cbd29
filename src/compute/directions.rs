//! Standard normal vectors of which any part can be made at any time, with the same bits on every processor.
//!
//! The bits come from Philox4x32-10 (Salmon et al., 2011). The Box-Muller transform has its own logarithm and sine, of
//! exactly rounded operations alone: a system's own may differ in the last digit, and would not be vectorised.

use std::f32::consts::{LN_2, PI};

use multiversion::multiversion;

/// Counters that are taken side by side. Each gives four values.
const LANES: usize = 64;
const BLOCK: usize = 4 * LANES;

/// Names a vector that has a value for each value of each parameter.
#[derive(Clone, Copy)]
pub struct Direction {
    pub seed: u64,
    pub number: u32,
}

impl Direction {
    /// Adds `scale` times its values for a parameter, from that parameter's value number `start` on.
    pub fn add_to(self, values: &mut [f32], parameter: u32, start: usize, scale: f32) {
        add(self, values, parameter, start, scale);
    }
}

#[multiversion(targets("x86_64+avx512f+avx512dq+avx512vl", "x86_64+avx2"))]
fn add(direction: Direction, values: &mut [f32], parameter: u32, start: usize, scale: f32) {
    let (key, mut rest, mut at) = ([direction.seed as u32, (direction.seed >> 32) as u32], values, start);
    while let Some(part) = rest.split_off_mut(..(BLOCK - at % BLOCK).min(rest.len())).filter(|part| !part.is_empty()) {
        let (first, mut bits) = ((at / BLOCK * LANES) as u64, [[0; LANES]; 4]);
        #[expect(clippy::needless_range_loop, reason = "the lane is a column of four rows")]
        for lane in 0..LANES {
            let counter = [first as u32 + lane as u32, (first >> 32) as u32, direction.number, parameter];
            [bits[0][lane], bits[1][lane], bits[2][lane], bits[3][lane]] = philox(counter, key);
        }
        let (bits, mut normals) = (bits.as_flattened(), [0.0; BLOCK]);
        for lane in 0..BLOCK / 2 {
            [normals[lane], normals[lane + BLOCK / 2]] = box_muller(bits[lane], bits[lane + BLOCK / 2]);
        }
        part.iter_mut().zip(&normals[at % BLOCK..]).for_each(|(value, normal)| *value += scale * normal);
        at += part.len();
    }
}

/// Words lie in the low halves of wide ones, where a vector's multiplication takes them from.
#[inline(always)]
fn philox(counter: [u32; 4], [mut low_key, mut high_key]: [u32; 2]) -> [u32; 4] {
    let [mut a, mut b, mut c, mut d] = [counter[0] as u64, counter[1] as u64, counter[2] as u64, counter[3] as u64];
    for _ in 0..10 {
        let (first, second) = (a as u32 as u64 * 0xd251_1f53, c as u32 as u64 * 0xcd9e_8d57);
        [a, b, c, d] = [second >> 32 ^ b ^ low_key as u64, second, first >> 32 ^ d ^ high_key as u64, first];
        (low_key, high_key) = (low_key.wrapping_add(0x9e37_79b9), high_key.wrapping_add(0xbb67_ae85));
    }
    [a as u32, b as u32, c as u32, d as u32]
}

#[inline(always)]
fn box_muller(for_radius: u32, for_angle: u32) -> [f32; 2] {
    const UNIT: f32 = 1.0 / (1_u64 << 31) as f32;
    const ROOT_OF_HALF: i32 = 0x3f35_04f3;
    // The uniform number is a power of two times a factor near one, whose logarithm is a short series.
    let uniform = (((for_radius >> 1) as i32 as f32 + 0.5) * UNIT).to_bits() as i32;
    let power = (uniform - ROOT_OF_HALF) >> 23;
    let factor = f32::from_bits((uniform - (power << 23)) as u32);
    let ratio = (factor - 1.0) / (factor + 1.0);
    let series = polynomial(ratio * ratio, [2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]);
    let radius = (-2.0 * (power as f32 * LN_2 + ratio * series)).sqrt();

    // The angle is within half a turn, and its last bit chooses the half.
    let angle = (for_angle & !1) as i32 as f32 * (UNIT * PI / 2.0);
    let sine = angle
        * polynomial(
            angle * angle,
            [-1.0 / 39_916_800.0, 1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0],
        );
    let cosine = polynomial(angle * angle, [-1.0 / 3_628_800.0, 1.0 / 40_320.0, -1.0 / 720.0, 1.0 / 24.0, -0.5, 1.0]);
    [radius * sine, f32::from_bits((radius * cosine).to_bits() ^ for_angle << 31)]
}

/// The highest power's coefficient comes first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for coefficient in &coefficients[1..] {
        sum = sum * x + coefficient;
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drawn(seed: u64, number: u32, parameter: u32, range: std::ops::Range<usize>) -> Vec<f32> {
        let mut values = vec![0.0; range.len()];
        Direction { seed, number }.add_to(&mut values, parameter, range.start, 1.0);
        values
    }

    #[test]
    fn philox_gives_the_known_answers_of_random123() {
        assert_eq!(philox([0; 4], [0; 2]), [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]);
        assert_eq!(philox([!0; 4], [!0; 2]), [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]);
        let (counter, key) = ([0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344], [0xa4093822, 0x299f31d0]);
        assert_eq!(philox(counter, key), [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1]);
    }

    #[test]
    fn the_transform_is_box_and_mullers_at_its_extremes_too() {
        for (radius, angle) in [0, 1, 77, 1 << 20, 1 << 31, 3_000_000_001, !0]
            .into_iter()
            .flat_map(|a| [0, 5, 1 << 30, 1 << 31, !0].map(|b| (a, b)))
        {
            let length = (-2.0 * ((f64::from(radius >> 1) + 0.5) / 2f64.powi(31)).ln()).sqrt();
            let (sine, cosine) = (f64::from(angle as i32) / 2f64.powi(32) * std::f64::consts::PI).sin_cos();
            let expected = [length * sine, length * cosine * if angle % 2 == 1 { -1.0 } else { 1.0 }];
            assert!(
                box_muller(radius, angle)
                    .iter()
                    .zip(expected)
                    .all(|(&found, expected)| (f64::from(found) - expected).abs() < 3e-5)
            );
        }
    }

    #[test]
    fn values_are_standard_normal_and_directions_are_unrelated() {
        let (count, own) = (1 << 20, drawn(7, 0, 0, 0..1 << 20));
        let mean = |term: &dyn Fn(usize) -> f32| (0..count).map(|at| f64::from(term(at))).sum::<f64>() / count as f64;
        for (power, moment, tolerance) in [(1, 0.0, 0.004), (2, 1.0, 0.006), (3, 0.0, 0.016), (4, 3.0, 0.04)] {
            assert!((mean(&|at| own[at].powi(power)) - moment).abs() < tolerance);
        }
        for other in [
            drawn(8, 0, 0, 0..count),
            drawn(7, 1, 0, 0..count),
            drawn(7, 0, 1, 0..count),
            drawn(7, 0, 0, 128..count + 128),
        ] {
            assert!(mean(&|at| own[at] * other[at]).abs() < 0.004);
        }
    }

    /// Checkpoints hold scalars that mean nothing under other directions.
    #[test]
    fn any_part_is_the_same_as_in_the_whole_and_never_changes() {
        let whole = drawn(1 << 40, 3, 9, 0..1000);
        assert_eq!(drawn(1 << 40, 3, 9, 250..777), whole[250..777]);
        assert_eq!(xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&whole)), 11_609_134_037_633_192_064);
    }
}
