//! The type that layers compute in, and the scaling that keeps fp16's gradients in range.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Kind;

/// The `model.precision` setting. Trainable values, their gradients and the optimizer's state are in fp32 whatever it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    #[default]
    Fp32,
    Bf16,
    Fp16,
}

impl Precision {
    pub fn kind(self) -> Kind {
        match self {
            Self::Fp32 => Kind::Float,
            Self::Bf16 => Kind::BFloat16,
            Self::Fp16 => Kind::Half,
        }
    }
}

/// What a loss is multiplied by before its backward pass, and its gradient divided by afterwards.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LossScale {
    pub factor: f32,
    /// Since the factor last changed.
    pub clean_steps: u32,
}

impl LossScale {
    const FIRST: f32 = 4096.0;
    const STEPS_TO_DOUBLE: u32 = 1000;

    /// `None` where the type has fp32's range.
    pub fn for_precision(precision: Precision) -> Option<Self> {
        (precision == Precision::Fp16).then_some(Self { factor: Self::FIRST, clean_steps: 0 })
    }

    /// After a gradient that is not finite. It says whether there was a lower factor to try.
    pub fn lower(&mut self) -> bool {
        let can_fall = self.factor > 1.0;
        *self = Self { factor: (self.factor / 2.0).max(1.0), clean_steps: 0 };
        can_fall
    }

    pub fn count_step(&mut self) {
        self.clean_steps += 1;
        if self.clean_steps == Self::STEPS_TO_DOUBLE {
            *self = Self { factor: 2.0 * self.factor, clean_steps: 0 };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_halves_down_to_one_and_doubles_after_clean_steps() {
        let mut scale = LossScale::for_precision(Precision::Fp16).unwrap();
        assert_eq!(std::iter::from_fn(|| scale.lower().then_some(())).count(), 12);
        (0..2999).for_each(|_| scale.count_step());
        assert_eq!(scale, LossScale { factor: 4.0, clean_steps: 999 });
    }
}
