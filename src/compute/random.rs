//! Random streams that depend on what they are for, never on the rank or on the order of calls.

use rand::distr::Distribution;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use super::host::{for_each_chunk, host_values};

/// A vector is drawn in blocks of this many values, each from a stream of its own, so that threads can share the work.
const BLOCK: usize = 1 << 16;

/// The experiment's seed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Seed(pub u64);

/// What a stream is for. The numbers are part of every result: add new ones, and never change one.
#[derive(Clone, Copy)]
pub enum Purpose {
    Initialisation = 1,
    HoldOut = 2,
    Limit = 3,
    Partition = 4,
    Cohort = 5,
    BatchOrder = 6,
    Dropout = 7,
    ClientHoldOut = 8,
    Absence = 9,
    Attackers = 10,
    Forgery = 11,
    Rounding = 12,
    PrivacyNoise = 13,
    Sampling = 14,
    Directions = 15,
    EmbeddingPrivacy = 16,
    LabelPrivacy = 17,
}

impl Seed {
    /// The stream for a purpose at a place, which is usually `[round, client]`.
    pub fn stream(self, purpose: Purpose, place: [usize; 2]) -> ChaCha8Rng {
        let words = [self.0, purpose as u64, place[0] as u64, place[1] as u64];
        ChaCha8Rng::from_seed(bytemuck::cast(words.map(u64::to_le_bytes)))
    }
}

/// A vector on the CPU, which does not depend on the number of threads.
pub fn random_vector(length: usize, distribution: impl Distribution<f32> + Sync, random: &mut ChaCha8Rng) -> Tensor {
    let (key, mut vector) = (random.random(), Tensor::empty([length as i64], (Kind::Float, Device::Cpu)));
    for_each_chunk(host_values(&mut vector), BLOCK, |offset, block| {
        let mut random = ChaCha8Rng::from_seed(key);
        random.set_stream(offset as u64);
        block.fill_with(|| distribution.sample(&mut random));
    });
    vector
}

/// SplitMix64's output function (Steele et al., 2014): the `index`th value of the sequence that `key` starts.
pub(super) fn mix(key: u64, index: u64) -> u64 {
    let mut bits = key.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mix_gives_splitmix64s_published_sequence() {
        assert_eq!([0, 1].map(|index| mix(1_234_567, index)), [6_457_827_717_110_365_317, 3_203_168_211_198_807_973]);
    }
}
