//! A run, as a report reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use walkdir::WalkDir;

use crate::run::folder::{CONFIG, METRICS};
use crate::run::summary::Summary;
use crate::settings::parse_yaml;
use crate::settings::read_text;

/// In a sweep's folder: its runs, those not yet begun too.
pub const PLANNED: &str = "sweep.json";

#[derive(Serialize, Deserialize)]
pub struct Planned {
    pub folder: String,
    pub experiment: Value,
}

/// By round.
pub type Series = BTreeMap<usize, f64>;

pub struct History {
    pub folder: PathBuf,
    pub experiment: Value,
    pub summary: Summary,
    /// Those that are complete.
    pub rounds: usize,
    /// Every metric that is one number, in the order of the file.
    pub metrics: Vec<(String, Series)>,
}

impl History {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        Self::of(folder, parse_yaml(&read_text(&path)?).with_context(|| path.display().to_string())?)
    }

    /// The runs that these folders are or hold, each once.
    pub fn find(folders: &[PathBuf]) -> Result<Vec<Self>> {
        let (mut runs, mut seen) = (Vec::new(), BTreeSet::new());
        for given in folders {
            let (mut entries, before) =
                (WalkDir::new(given).follow_links(true).sort_by_file_name().into_iter(), runs.len());
            while let Some(entry) = entries.next() {
                let entry = entry.with_context(|| format!("cannot read {}", given.display()))?;
                let folder = entry.path();
                if folder.join(PLANNED).is_file() {
                    let planned: Vec<Planned> =
                        serde_json::from_slice(&std::fs::read(folder.join(PLANNED))?).context(PLANNED)?;
                    planned.into_iter().try_for_each(|run| {
                        Self::of(&folder.join(run.folder), run.experiment).map(|run| runs.push(run))
                    })?;
                } else if folder.join(METRICS).is_file() {
                    runs.push(Self::read(folder)?);
                } else {
                    continue;
                }
                entries.skip_current_dir();
            }
            ensure!(runs.len() > before, "{} is no run's folder, and holds none", given.display());
        }
        runs.retain(|run| seen.insert(run.folder.canonicalize().unwrap_or(run.folder.clone())));
        Ok(runs)
    }

    fn of(folder: &Path, experiment: Value) -> Result<Self> {
        let mut history = Self {
            folder: folder.to_owned(),
            experiment,
            summary: Summary::read(folder),
            rounds: 0,
            metrics: Vec::new(),
        };
        let path = folder.join(METRICS);
        if !path.exists() {
            return Ok(history);
        }
        let mut lines =
            BufReader::new(std::fs::File::open(&path).with_context(|| format!("cannot read {}", path.display()))?)
                .lines()
                .peekable();
        while let Some(line) = lines.next().transpose()? {
            let Ok(record) = serde_json::from_str::<BTreeMap<&str, &RawValue>>(&line) else {
                // A live job may be writing the last.
                ensure!(lines.peek().is_none(), "{} is damaged at line {}", path.display(), history.rounds + 1);
                break;
            };
            history.rounds += 1;
            let mut record = Vec::from_iter(record);
            record.sort_by_key(|(name, _)| name.as_ptr());
            for (name, value) in record.into_iter().filter_map(|(name, value)| Some((name, value.get().parse().ok()?)))
            {
                match history.metrics.iter_mut().find(|(known, _)| known == name) {
                    Some((_, series)) => _ = series.insert(history.rounds, value),
                    None => history.metrics.push((name.to_owned(), [(history.rounds, value)].into())),
                }
            }
        }
        Ok(history)
    }

    pub fn series(&self, name: &str) -> Option<&Series> {
        self.metrics.iter().find_map(|(known, series)| (known == name).then_some(series))
    }

    /// The sum of these metrics up to each round.
    pub fn running_sum(&self, names: &[&str]) -> Series {
        let (parts, mut sum) = (Vec::from_iter(names.iter().filter_map(|name| self.series(name))), 0.0);
        let add = |round: usize| {
            sum += parts.iter().filter_map(|series| series.get(&round)).sum::<f64>();
            (round, sum)
        };
        (1..=self.rounds).map(add).collect()
    }

    pub fn planned_rounds(&self) -> usize {
        self.experiment["rounds"].as_u64().unwrap_or_default() as usize
    }

    pub fn is_finished(&self) -> bool {
        self.rounds >= self.planned_rounds()
    }

    pub fn has_diverged(&self) -> bool {
        self.summary.diverged.is_some()
    }

    pub fn status(&self) -> String {
        match (&self.summary.diverged, self.rounds) {
            (Some(message), _) => format!("diverged in {message}"),
            (None, rounds) if self.is_finished() => format!("finished, with {rounds} rounds"),
            (None, rounds) => format!("unfinished, with {rounds} of {} rounds", self.planned_rounds()),
        }
    }
}
