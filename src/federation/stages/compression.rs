//! Sending less than the whole uplink.

use anyhow::{Result, ensure};
use rand::distr::StandardUniform;
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use crate::compute::{largest_places, random_vector};
use crate::settings::Amount;

/// Values that share one range. A longer run would let one large value coarsen more of the others.
const BLOCK: usize = 512;
const VALUE_BYTES: usize = size_of::<f32>();

/// The `compression` choice. With error feedback, a client adds what it left out last time (Stich et al., 2018,
/// arXiv:1809.07599).
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Compression {
    /// The values of largest magnitude.
    TopK {
        /// How many values are sent.
        #[serde(default = "usual_k")]
        k: Amount,
        /// Whether a client adds what it left out last time.
        #[serde(default = "yes")]
        error_feedback: bool,
    },
    /// Each value is rounded at random, without bias, to even levels between its block's least and greatest.
    #[serde(alias = "quantize")]
    Quantise {
        /// For each value, from 1 to 16.
        #[serde(default = "usual_bits")]
        bits: usize,
        /// Whether a client adds what it left out last time.
        #[serde(default)]
        error_feedback: bool,
    },
}

fn usual_k() -> Amount {
    Amount::Percent(1.0)
}

fn yes() -> bool {
    true
}

fn usual_bits() -> usize {
    8
}

impl Compression {
    pub fn check(self) -> Result<()> {
        if let Self::Quantise { bits, error_feedback } = self {
            ensure!((1..=16).contains(&bits), "`compression.bits`: found {bits}, expected 1 to 16");
            ensure!(
                bits > 2 || !error_feedback,
                "`compression.error_feedback` needs 3 bits or more; with fewer, the error grows each round"
            );
        }
        Ok(())
    }

    pub fn feeds_back(self) -> bool {
        let (Self::TopK { error_feedback, .. } | Self::Quantise { error_feedback, .. }) = self;
        error_feedback
    }

    /// What the server decodes of one client's vector.
    pub fn apply(self, vector: &Tensor, random: &mut ChaCha8Rng) -> Tensor {
        let length = vector.numel();
        match self {
            Self::TopK { k, .. } => {
                let places = largest_places(vector, k.of(length).min(length));
                vector.zeros_like().scatter_(0, &places, &vector.gather(0, &places, false))
            }
            Self::Quantise { bits, .. } => {
                let (noise, levels) =
                    (random_vector(length, StandardUniform, random).to(vector.device()), f64::from((1 << bits) - 1));
                let round = |start: usize, end: usize| {
                    let [blocks, noise] = [vector, &noise]
                        .map(|all| all.slice(0, start as i64, end as i64, 1).view([-1, BLOCK.min(end - start) as i64]));
                    let (least, greatest) = (blocks.amin([1], true), blocks.amax([1], true));
                    let spacing = ((greatest - &least) / levels).clamp_min(f64::from(f32::MIN_POSITIVE));
                    let level = noise.addcdiv(&(blocks - &least), &spacing).floor_().clamp_max_(levels);
                    least.addcmul(&level, &spacing).view(-1)
                };
                let whole = length / BLOCK * BLOCK;
                let parts = [(0, whole), (whole, length)].into_iter().filter(|(start, end)| start < end);
                Tensor::cat(&Vec::from_iter(parts.map(|(start, end)| round(start, end))), 0)
            }
        }
    }

    /// The size of a vector of this length on the wire.
    pub fn bytes(self, length: usize) -> usize {
        match self {
            Self::TopK { k, .. } => {
                // The places go as 32-bit numbers or as a bit for each value, unless sending everything is shorter.
                let k = k.of(length).min(length);
                (k * VALUE_BYTES + (k * size_of::<u32>()).min(length.div_ceil(8))).min(length * VALUE_BYTES)
            }
            Self::Quantise { bits, .. } => (length * bits).div_ceil(8) + length.div_ceil(BLOCK) * 2 * VALUE_BYTES,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compute::{Purpose, Seed, download};

    fn top(k: Amount) -> Compression {
        Compression::TopK { k, error_feedback: true }
    }

    fn random() -> ChaCha8Rng {
        Seed(0).stream(Purpose::Rounding, [0, 0])
    }

    #[test]
    fn top_k_keeps_the_largest_magnitudes_and_counts_their_places() {
        let kept = top(Amount::Count(2)).apply(&Tensor::from_slice(&[1_f32, -5.0, 0.0, 3.0, -2.0]), &mut random());
        assert_eq!(download::<f32>(&kept), [0.0, -5.0, 0.0, 3.0, 0.0]);
        assert_eq!([1.0, 50.0, 100.0].map(|percent| top(Amount::Percent(percent)).bytes(1000)), [80, 2125, 4000]);
    }

    #[test]
    fn quantised_values_lie_on_their_blocks_levels_and_are_right_on_average() {
        // A block that spans 0 to 3, a block of zeros, and a short block.
        let vector = Tensor::from_slice(&[&[0.0, 3.0][..], &[1.25; 510], &[0.0; 512], &[-8.0, 4.0, 0.0_f32]].concat());
        let (compression, random) = (Compression::Quantise { bits: 2, error_feedback: false }, &mut random());
        let draws: Vec<Vec<f32>> = (0..100).map(|_| download(&compression.apply(&vector, random))).collect();
        assert!(draws.iter().all(|draw| draw[..2] == [0.0, 3.0] && draw[512..] == download::<f32>(&vector)[512..]));
        let rounded = || draws.iter().flat_map(|draw| &draw[2..512]);
        assert!(
            rounded().all(|value| [1.0, 2.0].contains(value))
                && (rounded().sum::<f32>() / 51_000.0 - 1.25).abs() < 0.01
        );
        assert_eq!(compression.bytes(1027), 257 + 3 * 8);
    }
}
