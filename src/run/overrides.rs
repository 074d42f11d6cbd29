//! `--set KEY=VALUE`.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::settings::parse_yaml;

/// Settings that outlive a change of kind, because the kinds of their choice share them.
const SHARED_BY_KINDS: [&str; 4] = ["clients", "fixed", "attackers", "mixing"];
/// Partitions that find their own number of clients.
const UNCOUNTED_KINDS: [&str; 3] = ["fednlp", "natural", "saved"];
/// Setting either key of a pair unsets the other.
const ALTERNATIVES: [[&str; 2]; 2] = [["epochs", "steps"], ["noise_multiplier", "epsilon"]];

#[derive(Clone, Debug)]
pub struct Override {
    path: Vec<String>,
    value: Value,
    /// What a path in the value is relative to.
    pub(super) folder: PathBuf,
}

impl FromStr for Override {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (key, value) = text.split_once('=').context("expected KEY=VALUE, such as client.lr=0.1")?;
        Self::new(
            key,
            parse_yaml(value).context("the value is not YAML; put quotes around text, inside the shell's own")?,
            ".".into(),
        )
    }
}

impl Override {
    pub(super) fn new(key: &str, value: Value, folder: PathBuf) -> Result<Self> {
        let path: Vec<String> = key.trim().split('.').map(String::from).collect();
        ensure!(path.iter().all(|part| !part.is_empty()), "expected a key such as client.lr before the `=`");
        Ok(Self { path, value, folder })
    }

    /// Whether it sets the dotted `key`, or something that holds it.
    pub(super) fn gives(&self, key: &str) -> bool {
        key.split('.').zip(&self.path).all(|(a, b)| a == b)
    }
}

pub(super) fn apply(tree: &mut Value, overrides: &[Override]) -> Result<()> {
    // Kinds go first, so that a new kind does not drop settings that were given with it.
    let mut overrides: Vec<&Override> = overrides.iter().collect();
    overrides.sort_by_key(|set| set.path.len() - usize::from(set.path.last().is_some_and(|last| last == "kind")));
    for Override { path, value, .. } in overrides {
        let (last, parents) = path.split_last().expect("a key has a part");
        let mut entries = entries_of(tree)?;
        for part in parents {
            entries = entries_of(entries.entry(part).or_insert(Value::Null))
                .with_context(|| format!("`{}`", path.join(".")))?;
        }
        match (entries.get_mut(last), value) {
            _ if last == "kind" => change_kind(entries, value),
            (Some(Value::Object(choice)), Value::String(_)) if choice.contains_key("kind") => {
                change_kind(choice, value)
            }
            _ => {
                for pair in ALTERNATIVES.iter().filter(|pair| pair.contains(&last.as_str()) && !value.is_null()) {
                    entries.retain(|key, _| !pair.contains(&key.as_str()));
                }
                entries.insert(last.clone(), value.clone());
            }
        }
    }
    Ok(())
}

/// The keys under a node. A choice that was written as a bare name gains its long form.
fn entries_of(node: &mut Value) -> Result<&mut Map<String, Value>> {
    match node {
        Value::Null => *node = json!({}),
        Value::String(kind) => *node = json!({ "kind": kind }),
        _ => {}
    }
    let Value::Object(entries) = node else { bail!("it is under a key that holds a plain value") };
    Ok(entries)
}

fn change_kind(choice: &mut Map<String, Value>, kind: &Value) {
    if choice.get("kind") != Some(kind) && UNCOUNTED_KINDS.iter().any(|uncounted| kind == uncounted) {
        choice.shift_remove("clients");
    }
    if choice.get("kind").is_some_and(|old| old != kind) {
        choice.retain(|key, _| SHARED_BY_KINDS.contains(&key.as_str()));
    }
    choice.insert("kind".to_owned(), kind.clone());
}
