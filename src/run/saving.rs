//! The `checkpoint` part of an experiment: when to save, and which models to keep.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::record::Record;
use crate::settings::{Positive, unknown};

pub fn lower_is_better(metric: &str) -> bool {
    metric.split('_').any(|word| ["loss", "perplexity", "error"].contains(&word))
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CheckpointSettings {
    /// Rounds between saves, besides those by time.
    every: Option<NonZeroUsize>,
    /// Between saves.
    minutes: Positive,
    /// Rounds whose model is kept.
    keep: Vec<NonZeroUsize>,
    /// The validation metric by which the best model is kept.
    keep_best: Option<String>,
}

impl Default for CheckpointSettings {
    fn default() -> Self {
        Self { every: None, minutes: Positive(10.0), keep: Vec::new(), keep_best: None }
    }
}

impl CheckpointSettings {
    /// `metrics` are those that the run will have on validation data.
    pub(super) fn check(&self, rounds: NonZeroUsize, metrics: &[&str]) -> Result<()> {
        if let Some(round) = self.keep.iter().find(|&&round| round > rounds) {
            anyhow::bail!("`checkpoint.keep` names round {round}, but `rounds` is {rounds}");
        }
        if let Some(metric) = &self.keep_best {
            ensure!(
                !metrics.is_empty(),
                "`checkpoint.keep_best` needs `data.validation` and evaluation; nothing is chosen on test data"
            );
            ensure!(metrics.contains(&&**metric), "`checkpoint.keep_best`: {}", unknown("metric", metric, metrics));
        }
        Ok(())
    }

    pub(super) fn is_due(&self, round: usize, since_last_save: Duration) -> bool {
        self.every.is_some_and(|every| round % every == 0) || since_last_save.as_secs_f64() >= self.minutes.0 * 60.0
    }

    /// The round's score by `keep_best`, signed so that higher is better.
    pub(super) fn merit(&self, record: &Record) -> Option<f64> {
        let metric = self.keep_best.as_deref()?;
        let score = record.scores.get(&format!("validation_{metric}"))?.as_f64()?;
        Some(if lower_is_better(metric) { -score } else { score })
    }

    pub(super) fn folder_kept_for(&self, round: usize) -> Option<PathBuf> {
        self.keep.iter().any(|kept| kept.get() == round).then(|| format!("models/round-{round}").into())
    }
}
