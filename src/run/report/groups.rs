//! Runs that differ only in their seeds, and the keys that tell such groups apart.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::Value;

use super::history::History;
use crate::run::identity::{FREE_KEYS, flattened};

/// Their defaults follow from the algorithm and the stages.
const DERIVED_KEYS: [&str; 3] = ["selection", "server.weighting", "server.momentum"];

pub struct Group {
    pub runs: Vec<History>,
    pub settings: BTreeMap<String, String>,
}

pub struct Groups {
    pub groups: Vec<Group>,
    /// All that differ, in the order of an experiment.
    pub differing: Vec<String>,
    /// Those among them that a label names.
    pub keys: Vec<String>,
}

impl Groups {
    pub fn new(runs: Vec<History>) -> Self {
        let (mut groups, mut places, mut differing) = (Vec::<Group>::new(), HashMap::new(), Vec::new());
        for run in runs {
            let mut settings = flattened(&run.experiment);
            settings.retain(|(key, _)| key != "seed" && !FREE_KEYS.contains(&&**key));
            differing.extend(Vec::from_iter(
                settings.iter().map(|(key, _)| key.clone()).filter(|key| !differing.contains(key)),
            ));
            let settings = BTreeMap::from_iter(settings.into_iter().map(|(key, value)| (key, text_of(&value))));
            let place = *places.entry(settings.clone()).or_insert_with(|| {
                groups.push(Group { runs: Vec::new(), settings });
                groups.len() - 1
            });
            match groups[place].runs.iter().find(|other| other.experiment["seed"] == run.experiment["seed"]) {
                Some(twin) => log::warn!(
                    "{} repeats {}, seed and all, and is left out",
                    run.folder.display(),
                    twin.folder.display()
                ),
                None => groups[place].runs.push(run),
            }
        }
        let distinct = |keys: &[String]| {
            HashSet::<Vec<_>>::from_iter(
                groups.iter().map(|group| keys.iter().map(|key| group.settings.get(key)).collect()),
            )
            .len()
        };
        differing.retain(|key| distinct(std::slice::from_ref(key)) > 1);
        // A key that only some kinds have, or that follows from others, is named only if it is needed.
        let is_plain = |key: &String| {
            groups.iter().all(|group| group.settings.contains_key(key)) && !DERIVED_KEYS.contains(&&**key)
        };
        let (mut keys, others): (Vec<String>, Vec<String>) = differing.iter().cloned().partition(is_plain);
        for key in others {
            let before = distinct(&keys);
            keys.push(key);
            keys.truncate(keys.len() - usize::from(distinct(&keys) == before));
        }
        keys.sort_by_key(|key| key.matches('.').count());
        // Numbers rise, and other values stay in the order in which they came.
        let came = Vec::from_iter(
            keys.iter().map(|key| Vec::from_iter(groups.iter().map(|group| group.settings.get(key).cloned()))),
        );
        let place = |group: &Group| {
            let of_key = |(key, came): (&String, &Vec<Option<String>>)| {
                let own = group.settings.get(key);
                let number = own.and_then(|own| own.parse::<f64>().ok()).filter(|number| number.is_finite());
                (number, came.iter().position(|other| other.as_ref() == own))
            };
            Vec::from_iter(keys.iter().zip(&came).map(of_key))
        };
        let mut placed = Vec::from_iter(groups.into_iter().map(|group| (place(&group), group)));
        placed.sort_by(|a, b| a.0.partial_cmp(&b.0).expect("the numbers are finite"));
        Self { groups: placed.into_iter().map(|(_, group)| group).collect(), differing, keys }
    }

    /// A path is cut to as much of its end as tells it from the others.
    pub fn value(&self, group: &Group, key: &str) -> String {
        let Some(own) = group.settings.get(key) else { return String::new() };
        let others = || self.groups.iter().filter_map(|other| other.settings.get(key)).filter(|other| *other != own);
        let mut ends = own.rmatch_indices('/').filter(|_| own.starts_with('/')).map(|(at, _)| &own[at..]);
        ends.find(|end| !others().any(|other| other.ends_with(end))).map_or(own.as_str(), |end| &end[1..]).to_owned()
    }

    /// For a legend. A kind's name speaks for itself.
    pub fn label(&self, group: &Group) -> String {
        let part = |key: &String| {
            let (value, last) = (self.value(group, key), key.rsplit('.').next().unwrap_or(key));
            let is_unique = self.keys.iter().filter(|other| other.rsplit('.').next() == Some(last)).count() == 1;
            match value {
                value if value.is_empty() => None,
                value if key == "algorithm" || key == "model.name" => Some(value),
                value => Some(format!("{} {value}", if is_unique { last } else { key })),
            }
        };
        let parts = Vec::from_iter(self.keys.iter().filter_map(part));
        if parts.is_empty() { group.settings.get("algorithm").cloned().unwrap_or_default() } else { parts.join(", ") }
    }
}

fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other => other.to_string().trim_end_matches(".0").to_owned(),
    }
}
