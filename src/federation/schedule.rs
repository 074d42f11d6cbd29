//! How a learning rate changes, over the rounds of a run or over the steps of a round.

use std::f64::consts::PI;
use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;

use crate::settings::{Amount, NonNegative};

/// The choice of `client.schedule` and of `client.step_schedule`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Schedule {
    /// The same rate after the warm-up.
    Constant {
        /// How long the rate rises at first.
        #[serde(default, deserialize_with = "none_if_zero")]
        warmup: Option<Amount>,
    },
    /// Falls in a straight line.
    Linear(Decay),
    /// Falls along half a cosine.
    Cosine(Decay),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Decay {
    /// How long the rate rises at first.
    #[serde(deserialize_with = "none_if_zero")]
    warmup: Option<Amount>,
    /// The rate that it falls to.
    floor: NonNegative,
    /// Where it gets there, if not at the end.
    length: Option<NonZeroUsize>,
}

fn none_if_zero<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Amount>, D::Error> {
    let given = Option::<Value>::deserialize(deserializer)?.filter(|value| *value != 0);
    given.map(Amount::try_from).transpose().map_err(de::Error::custom)
}

impl Schedule {
    /// The rate at number `place`, from 0, of `count`. Unless `length` cuts it short, it is never zero.
    pub fn rate(self, peak: f64, place: usize, count: usize) -> f64 {
        let Decay { warmup, floor: NonNegative(floor), length } = self.decay();
        let length = length.map_or(count, usize::from);
        let warmup = warmup.map_or(0, |warmup| warmup.of(length));
        if place < warmup {
            return peak * (place + 1) as f64 / warmup as f64;
        }
        let progress = if place < length { (place - warmup) as f64 / (length - warmup) as f64 } else { 1.0 };
        let fallen = match self {
            Self::Constant { .. } => 0.0,
            Self::Linear(_) => progress,
            Self::Cosine(_) => (1.0 - (PI * progress).cos()) / 2.0,
        };
        peak - fallen * (peak - floor).max(0.0)
    }

    pub fn floor(self) -> f64 {
        self.decay().floor.0
    }

    /// Whether another count would have given other rates from the start.
    pub fn depends_on_count(self) -> bool {
        let Decay { warmup, length, .. } = self.decay();
        length.is_none() && !(matches!(self, Self::Constant { .. }) && matches!(warmup, None | Some(Amount::Count(_))))
    }

    fn decay(self) -> Decay {
        match self {
            Self::Constant { warmup } => Decay { warmup, ..Decay::default() },
            Self::Linear(decay) | Self::Cosine(decay) => decay,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn rates_are_those_worked_by_hand() {
        for (schedule, expected, depends_on_count) in [
            (json!({"constant": {"warmup": 0}}), [8.0; 6], false),
            (json!({"constant": {"warmup": 4}}), [2.0, 4.0, 6.0, 8.0, 8.0, 8.0], false),
            (json!({"constant": {"warmup": "33%"}}), [4.0, 8.0, 8.0, 8.0, 8.0, 8.0], true),
            (json!({"linear": {"warmup": 2}}), [4.0, 8.0, 8.0, 6.0, 4.0, 2.0], true),
            (json!({"cosine": {"floor": 4, "length": 3}}), [8.0, 7.0, 5.0, 4.0, 4.0, 4.0], false),
        ] {
            let schedule: Schedule = serde_json::from_value(schedule).unwrap();
            assert!(
                expected.iter().zip(0..).all(|(rate, place)| (schedule.rate(8.0, place, 6) - rate).abs() < 1e-12),
                "{schedule:?}"
            );
            assert_eq!(schedule.depends_on_count(), depends_on_count);
        }
    }
}
