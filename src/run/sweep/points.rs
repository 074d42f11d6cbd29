//! The sweep file, and the points that it spans.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Deserializer, de};
use serde_json::{Map, Value};

use crate::run::Override;
use crate::run::report::Options;
use crate::settings;
use crate::settings::parse_yaml;

const MOST_RUNS: usize = 100_000;
const LONGEST_NAME: usize = 120;

/// Dotted keys of an experiment, with their values.
type Sets = Map<String, Value>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SweepFile {
    pub experiment: PathBuf,
    #[serde(default)]
    set: Sets,
    #[serde(default)]
    list: Vec<Sets>,
    /// Each value is a list.
    #[serde(default)]
    grid: Sets,
    #[serde(default)]
    exclude: Vec<Sets>,
    #[serde(default = "one_seed", deserialize_with = "count_or_list")]
    pub seeds: Vec<u64>,
    #[serde(default)]
    pub report: Options,
    #[serde(skip)]
    folder: PathBuf,
}

pub struct Point {
    pub name: String,
    overrides: Vec<Override>,
}

fn one_seed() -> Vec<u64> {
    vec![0]
}

fn count_or_list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u64>, D::Error> {
    let given = Value::deserialize(deserializer)?;
    let seeds = given
        .as_u64()
        .map(|count| Vec::from_iter(0..count.min(MOST_RUNS as u64 + 1)))
        .or_else(|| Vec::deserialize(given).ok());
    let are_distinct = |seeds: &Vec<u64>| !seeds.is_empty() && HashSet::<&u64>::from_iter(seeds).len() == seeds.len();
    seeds
        .filter(are_distinct)
        .ok_or_else(|| de::Error::custom("expected a count above 0, or a list of different whole numbers"))
}

impl SweepFile {
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let mut tree = parse_yaml(text)?;
        ensure!(
            tree["task"].is_null(),
            "it is an experiment; a sweep names one under `experiment`, and has a `grid` or a `list`"
        );
        tree.as_object_mut().context("a sweep needs at least `experiment`")?.retain(|_, value| !value.is_null());
        let (file, folder): (Self, _) = (settings::parse(tree)?, std::path::absolute(path)?.with_file_name(""));
        Ok(Self { experiment: folder.join(&file.experiment), folder, ..file })
    }

    /// Each item of the list with each combination of the grid, but for the exclusions.
    pub fn points(&self, overrides: &[Override]) -> Result<Vec<Point>> {
        let mut points = if self.list.is_empty() { vec![Sets::new()] } else { self.list.clone() };
        for (key, values) in &self.grid {
            let values = values.as_array().filter(|values| !values.is_empty());
            let values = values.with_context(|| {
                format!(
                    "`grid.{key}` needs a list of values; write an inner key with dots, as in `client.lr: [0.1, 0.01]`"
                )
            })?;
            ensure!(self.list.iter().all(|item| !item.contains_key(key)), "`{key}` is in both `grid` and `list`");
            ensure!(points.len() * values.len() <= MOST_RUNS, "it has more than the limit of {MOST_RUNS} runs");
            let with =
                |point: &Sets, value: &Value| point.clone().into_iter().chain([(key.clone(), value.clone())]).collect();
            points = points.iter().flat_map(|point| values.iter().map(|value| with(point, value))).collect();
        }
        let is_same = |a: &Value, b: &Value| a == b || a.is_number() && a.as_f64() == b.as_f64();
        let matches = |point: &Sets, excluded: &Sets| {
            excluded.iter().all(|(key, value)| point.get(key).is_some_and(|own| is_same(own, value)))
        };
        if let Some(idle) = self.exclude.iter().find(|excluded| !points.iter().any(|point| matches(point, excluded))) {
            bail!("`exclude`: {} matches no point", Value::from(idle.clone()));
        }
        points.retain(|point| !self.exclude.iter().any(|excluded| matches(point, excluded)));
        ensure!(!points.is_empty(), "`exclude` leaves no point");
        ensure!(points.len() * self.seeds.len() <= MOST_RUNS, "it has more than the limit of {MOST_RUNS} runs");

        let as_overrides = |sets: &Sets| {
            ensure!(!sets.contains_key("seed"), "list the seeds under `seeds`");
            sets.iter()
                .map(|(key, value)| Override::new(key, value.clone(), self.folder.clone()))
                .collect::<Result<Vec<_>>>()
        };
        let (common, mut names) = ([&as_overrides(&self.set)?, overrides].concat(), HashSet::new());
        let point = |sets: &Sets| {
            ensure!(names.insert(name_of(sets)), "the point {} is there twice", name_of(sets));
            Ok(Point { name: name_of(sets), overrides: [&common[..], &as_overrides(sets)?].concat() })
        };
        points.iter().map(point).collect()
    }
}

impl Point {
    pub fn with_seed(&self, seed: u64) -> Result<Vec<Override>> {
        Ok(self.overrides.iter().cloned().chain([Override::new("seed", seed.into(), PathBuf::new())?]).collect())
    }

    /// Within the sweep's folder.
    pub fn folder(&self, seed: u64) -> String {
        format!("{}/seed-{seed}", self.name)
    }
}

/// It depends on the point alone, so that a sweep can grow. Where letters had to go, a digest keeps names apart.
fn name_of(sets: &Sets) -> String {
    let mut parts = Vec::from_iter(
        sets.iter()
            .map(|(key, value)| format!("{key}={}", value.as_str().map_or_else(|| value.to_string(), String::from))),
    );
    parts.sort();
    let whole = if parts.is_empty() { "base".to_owned() } else { parts.join(",") };
    let words = whole
        .split(|letter: char| !letter.is_ascii_alphanumeric() && !"._=,+-".contains(letter))
        .filter(|word| !word.is_empty());
    let plain: String = Vec::from_iter(words).join("_").chars().take(LONGEST_NAME).collect();
    if plain == whole { whole } else { format!("{plain}-{:08x}", xxhash_rust::xxh3::xxh3_64(whole.as_bytes()) as u32) }
}
