//! Numbers that are checked as they are read.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::schema::{PERCENTAGE, written_schema};

macro_rules! bounded {
    ($name:ident, $expected:literal, $holds:expr) => {
        #[doc = concat!("Holds ", $expected, ".")]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(try_from = "f64")]
        pub struct $name(pub f64);

        impl TryFrom<f64> for $name {
            type Error = String;

            fn try_from(value: f64) -> Result<Self, String> {
                let holds: fn(f64) -> bool = $holds;
                if holds(value) { Ok(Self(value)) } else { Err(format!("found {value}, expected {}", $expected)) }
            }
        }
    };
}

bounded!(Positive, "a number above 0", |value| value > 0.0);
bounded!(NonNegative, "a number of at least 0", |value| value >= 0.0);
bounded!(Fraction, "a number of at least 0 and below 1", |value| (0.0..1.0).contains(&value));

/// The number in `10%`.
pub fn parse_percentage(text: &str) -> Option<f64> {
    text.trim().strip_suffix('%')?.trim().parse().ok()
}

/// A part of a whole: a count, a percentage or `all`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum Amount {
    Count(usize),
    Percent(f64),
    #[default]
    All,
}

impl Amount {
    /// A percentage rounds to the nearest count, and to at least one.
    pub fn of(self, whole: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => ((percent * whole as f64 / 100.0).round() as usize).max(1),
            Self::All => whole,
        }
    }
}

impl TryFrom<Value> for Amount {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match (value.as_u64(), value.as_str().and_then(parse_percentage)) {
            (Some(count @ 1..), _) => Ok(Self::Count(count as usize)),
            (_, Some(percent)) if percent > 0.0 && percent <= 100.0 => Ok(Self::Percent(percent)),
            _ if value == "all" => Ok(Self::All),
            _ => Err(format!("found {value}, expected a count above 0, a percentage such as 10%, or all")),
        }
    }
}

impl From<Amount> for Value {
    fn from(amount: Amount) -> Self {
        match amount {
            Amount::Count(count) => count.into(),
            Amount::Percent(percent) => format!("{percent}%").into(),
            Amount::All => "all".into(),
        }
    }
}

written_schema!(Positive, {"title": "a number above 0", "type": "number", "exclusiveMinimum": 0});
written_schema!(NonNegative, {"title": "a number from 0", "type": "number", "minimum": 0});
written_schema!(Fraction, {"title": "a number from 0 to below 1", "type": "number", "minimum": 0, "exclusiveMaximum": 1});
written_schema!(Amount, {
    "title": "a count, a percentage or `all`",
    "anyOf": [{"type": "integer", "minimum": 0}, {"type": "string", "pattern": PERCENTAGE}, {"const": "all"}],
});
