//! Randomised response (Warner, 1965) on what the leader sends and on what it learns from.

use rand::RngExt;
use rand::distr::StandardUniform;
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use crate::compute::{Purpose, Seed, random_vector};
use crate::settings::NonNegative;
use crate::task::Example;

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EmbeddingPrivacy {
    /// Without it, no bit is flipped.
    epsilon: Option<NonNegative>,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LabelPrivacy {
    /// For one label.
    epsilon: NonNegative,
}

impl EmbeddingPrivacy {
    /// One where a value is above zero and else zero, each flipped with probability `1 / (e^(epsilon / 2) + 1)`.
    pub fn protect(self, features: &Tensor, random: &mut ChaCha8Rng) -> Tensor {
        let chance = self.epsilon.map_or(0.0, |epsilon| 1.0 / ((epsilon.0 / 2.0).exp() + 1.0));
        let flips = random_vector(features.numel(), StandardUniform, random).lt(chance).view_as(features);
        features.gt(0.0).logical_xor(&flips.to(features.device())).to_kind(Kind::Float)
    }
}

impl LabelPrivacy {
    /// Each label is replaced once for the whole run, since fresh draws would average out.
    pub fn protect<'a>(self, examples: impl Iterator<Item = &'a Example>, classes: u32, seed: Seed) -> Vec<Example> {
        let kept = 1.0 / (1.0 + f64::from(classes - 1) * (-self.epsilon.0).exp());
        let mut random = seed.stream(Purpose::LabelPrivacy, [0, 0]);
        let mut respond = |&label: &u32| {
            if random.random_bool(kept) { label } else { (label + random.random_range(1..classes)) % classes }
        };
        examples
            .map(|example| Example::new(example.content.clone(), example.targets.iter().map(&mut respond).collect()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::task::Content;

    #[test]
    fn bits_and_labels_change_as_often_as_epsilon_says() {
        let (features, random) = (
            Tensor::from_slice(&[0.5_f32, -2.0]).repeat([1, 20_000, 1]),
            &mut Seed(0).stream(Purpose::EmbeddingPrivacy, [0, 0]),
        );
        let sent = EmbeddingPrivacy { epsilon: Some(NonNegative(2.0 * 3_f64.ln())) }.protect(&features, random);
        assert!(sent.mean_dim(1, false, None).view(-1).allclose(
            &Tensor::from_slice(&[0.75_f32, 0.25]),
            0.0,
            0.01,
            false
        ));

        let example = Example::new(Content::Text(Vec::new()), vec![1; 20_000]);
        let labels = LabelPrivacy { epsilon: NonNegative(6_f64.ln()) }
            .protect([&example].into_iter(), 3, Seed(0))
            .remove(0)
            .targets;
        for (class, share) in [0.125, 0.75, 0.125].into_iter().enumerate() {
            assert!(
                (labels.iter().filter(|&&label| label as usize == class).count() as f64 / 20_000.0 - share).abs()
                    < 0.01
            );
        }
    }
}
