//! The vocabulary that every part uses for its settings, and the reading of files that people type.

pub mod choice;
mod numbers;
pub mod schema;
mod text;

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use choice::{Choice, Registry};
pub use numbers::{Amount, Fraction, NonNegative, Positive, parse_percentage};
pub use text::{check_yaml, decode, decode_leniently, parse_yaml, read_text};

/// Turns a parsed file into settings. An error names the key and, for a misspelt name, the nearest known one.
pub fn parse<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let (key, message) = (error.path().to_string(), error.inner().to_string());
        match (key.as_str(), message.strip_prefix('`')) {
            (".", _) => anyhow!(reword(&message)),
            // A choice has already named the key within it.
            (_, Some(inner)) => anyhow!("`{key}.{inner}"),
            (_, None) => anyhow!("`{key}`: {}", reword(&message)),
        }
    })
}

/// Gives one part of an experiment those of the `defaults` that it lacks.
pub fn fill(experiment: &mut Value, part: &str, defaults: Value) {
    let own = experiment.as_object_mut().and_then(|parts| parts.entry(part).or_insert(json!({})).as_object_mut());
    if let (Some(own), Value::Object(defaults)) = (own, defaults) {
        defaults.into_iter().for_each(|(key, value)| _ = own.entry(key).or_insert(value));
    }
}

/// Puts serde's messages in a user's terms.
fn reword(message: &str) -> String {
    let names: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
    if message.starts_with("unknown field") {
        return unknown("key", names[0], &names[1..]);
    }
    if message.starts_with("unknown variant") {
        return unknown("kind", names[0], &names[1..]);
    }
    let terms = [
        ("missing field", "missing key"),
        ("a nonzero usize", "a whole number above 0"),
        ("expected usize", "expected a whole number"),
        ("expected u64", "expected a whole number"),
        ("expected f64", "expected a number"),
        ("invalid type: null", "found nothing"),
        ("invalid type:", "found"),
        ("invalid value:", "found"),
        ("sequence", "list"),
    ];
    terms.iter().fold(message.to_owned(), |message, (theirs, ours)| message.replace(theirs, ours))
}

/// A message that `name` is not among `known`, with the nearest if one is near.
pub fn unknown(what: &str, name: &str, known: &[impl AsRef<str>]) -> String {
    const LISTED: usize = 20;
    let known: Vec<&str> = known.iter().map(AsRef::as_ref).collect();
    let likeness = |other: &str| strsim::jaro_winkler(&name.to_lowercase(), &other.to_lowercase());
    let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let list = known.iter().take(LISTED).copied().collect::<Vec<_>>().join(", ");
    let more = if known.len() > LISTED { ", ..." } else { "" };
    match nearest {
        None => format!("unknown {what} `{name}`; none is taken here"),
        Some(nearest) if likeness(nearest) > 0.75 => {
            format!("unknown {what} `{name}`; did you mean `{nearest}`? (known: {list}{more})")
        }
        Some(_) => format!("unknown {what} `{name}` (known: {list}{more})"),
    }
}
