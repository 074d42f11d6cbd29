//! Rotary position embedding (Su et al., 2021), with the scalings that transformers' configs name.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tch::{Kind, Tensor};

use crate::compute::{differentiable, turn_pairs, upload};
use crate::settings::Positive;

/// `rope_parameters` in `config.json`, or its older name `rope_scaling`.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RopeSettings {
    rope_type: Option<String>,
    /// The older name of `rope_type`. Files may have both.
    r#type: Option<String>,
    rope_theta: Option<Positive>,
    factor: Option<Positive>,
    original_max_position_embeddings: Option<Positive>,
    low_freq_factor: Option<Positive>,
    high_freq_factor: Option<Positive>,
    attention_factor: Option<Positive>,
    beta_fast: Option<Positive>,
    beta_slow: Option<Positive>,
    partial_rotary_factor: Option<Positive>,
}

#[derive(Clone)]
pub struct Rotary {
    /// Radians a position, for each pair of a head's features.
    frequencies: Vec<f32>,
    amplitude: f64,
}

impl Rotary {
    pub fn new(settings: &RopeSettings, theta: Positive, head_width: i64, positions: usize) -> Result<Self> {
        ensure!(head_width % 2 == 0, "rotary embedding needs an even head size, not {head_width}");
        ensure!(settings.partial_rotary_factor.is_none_or(|share| share.0 == 1.0), "`partial_rotary_factor` must be 1");
        let kind = settings.rope_type.as_deref().or(settings.r#type.as_deref()).unwrap_or("default");
        let need = |value: Option<Positive>, key| {
            value.map(|value| value.0).with_context(|| format!("{kind} rope scaling needs `{key}`"))
        };
        let Positive(theta) = settings.rope_theta.unwrap_or(theta);
        let pairs = head_width as f64 / 2.0;
        let trained_length = settings.original_max_position_embeddings.map_or(positions as f64, |length| length.0);
        let plain = |pair: f64| theta.powf(-pair / pairs);
        let ramp = |value: f64, from: f64, to: f64| ((value - from) / (to - from).max(1e-3)).clamp(0.0, 1.0);

        // Every scaling divides a frequency by `factor`, wholly or in part; `slowed` gives the part for each pair.
        let mut amplitude = 1.0;
        let slowed: Box<dyn Fn(f64) -> f64> = match kind {
            // Dynamic scaling starts past `max_position_embeddings`, where no sequence of ours goes.
            "default" | "dynamic" => Box::new(|_| 0.0),
            "linear" => Box::new(|_| 1.0),
            "llama3" => {
                let (low, high) = (
                    need(settings.low_freq_factor, "low_freq_factor")?,
                    need(settings.high_freq_factor, "high_freq_factor")?,
                );
                Box::new(move |pair| 1.0 - ramp(trained_length * plain(pair) / TAU, low, high))
            }
            "yarn" => {
                let pair_turning = |turns: f64| pairs * (trained_length / (turns * TAU)).ln() / theta.ln();
                let first = pair_turning(settings.beta_fast.map_or(32.0, |turns| turns.0)).floor().max(0.0);
                let last = pair_turning(settings.beta_slow.map_or(1.0, |turns| turns.0)).ceil().min(2.0 * pairs - 1.0);
                let usual = 1.0 + 0.1 * need(settings.factor, "factor")?.max(1.0).ln();
                amplitude = settings.attention_factor.map_or(usual, |factor| factor.0);
                Box::new(move |pair| ramp(pair, first, last))
            }
            _ => bail!("{kind} rope scaling is not implemented; these are: linear, dynamic, llama3, yarn"),
        };
        let factor = if kind == "default" { 1.0 } else { need(settings.factor, "factor")? };
        let frequency = |pair: f64| plain(pair) * (1.0 - slowed(pair) + slowed(pair) / factor);
        Ok(Self { frequencies: (0..head_width / 2).map(|pair| frequency(pair as f64) as f32).collect(), amplitude })
    }

    /// For positions `[clients, rows, 1]`.
    pub fn angles(&self, positions: &Tensor) -> Angles {
        let angles =
            (positions.to_kind(Kind::Float) * upload(&self.frequencies, &[-1], positions.device())).unsqueeze(2);
        Angles([angles.cos() * self.amplitude, angles.sin() * self.amplitude])
    }
}

/// The cosines and the sines, each `[clients, rows, 1, pairs]`.
pub struct Angles([Tensor; 2]);

impl Angles {
    /// Rotates `[clients, rows, heads * head_width]`.
    pub fn rotate(&self, x: &Tensor) -> Tensor {
        let angles = self.0.each_ref().map(Tensor::shallow_clone);
        differentiable(x, false, |x| {
            (turn_pairs(&x, &angles, 1.0), move |gradient: &Tensor| Some(turn_pairs(gradient, &angles, -1.0)))
        })
    }
}
