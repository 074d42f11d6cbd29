//! A partition as a JSON file: each client's name, with its rows of the training file, numbered from 0.

use std::collections::HashMap;
use std::fmt::{self, Write as _};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::Holdings;
use crate::data::{Origin, Provenance};
use crate::settings::read_text;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a row's number from 0, or [row, part]")]
enum Entry {
    Row(usize),
    /// One of the examples of a row that gives several.
    Part(usize, usize),
}

impl Holdings {
    pub fn to_json(&self, origins: &[Origin]) -> Result<String> {
        let mut text = String::new();
        for (name, examples) in self.names.iter().zip(&self.examples) {
            let entries = examples.iter().map(|&example| match origins[example as usize] {
                Origin { row, part: None } => Entry::Row(row),
                Origin { row, part: Some(part) } => Entry::Part(row, part),
            });
            let (name, entries) = (serde_json::to_string(name)?, serde_json::to_string(&Vec::from_iter(entries))?);
            write!(text, "{}\n{name}: {entries}", if text.is_empty() { "{" } else { "," })?;
        }
        Ok(text + "\n}\n")
    }

    pub(super) fn read(path: &Path, data: &Provenance) -> Result<Self> {
        let text = read_text(path)?;
        Self::parse(&text, data).with_context(|| path.display().to_string())
    }

    fn parse(text: &str, data: &Provenance) -> Result<Self> {
        let Clients(clients) = serde_json::from_str(text)?;
        let mut named: HashMap<Entry, Vec<u32>> = HashMap::new();
        for (&Origin { row, part }, example) in data.origins.iter().zip(0..) {
            for entry in [Some(Entry::Row(row)), part.map(|part| Entry::Part(row, part))].into_iter().flatten() {
                named.entry(entry).or_default().push(example);
            }
        }
        let (mut holders, mut absent) = (vec![None; data.origins.len()], 0);
        let mut holdings = Self { examples: Vec::new(), names: Vec::new() };
        for (name, entries) in &clients {
            let mut examples = Vec::new();
            for entry @ (Entry::Row(row) | Entry::Part(row, _)) in entries {
                let rows = data.rows;
                ensure!(*row < rows, "client {name} has row {row}, but the training file's rows are 0 to {}", rows - 1);
                absent += usize::from(!named.contains_key(entry));
                for &example in named.get(entry).into_iter().flatten() {
                    if let Some(other) = holders[example as usize].replace(name) {
                        bail!("row {row} is given twice, to clients {other} and {name}");
                    }
                    examples.push(example);
                }
            }
            ensure!(
                !examples.is_empty(),
                "client {name} has no row that is training data; remove the client, or hold out less"
            );
            holdings.examples.push(examples);
            holdings.names.push(name.clone());
        }
        ensure!(!clients.is_empty(), "it has no clients");
        let unheld = holders.iter().filter(|holder| holder.is_none()).count();
        for (count, what) in [
            (absent, "rows that are held out, left out or past `data.limit`"),
            (unheld, "training examples that no client has"),
        ] {
            if count > 0 {
                log::warn!("partition: {what}: {count}");
            }
        }
        Ok(holdings)
    }
}

/// In the file's order. A map of JSON would keep only the last of two clients with one name.
struct Clients(Vec<(String, Vec<Entry>)>);

impl<'de> Deserialize<'de> for Clients {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Clients {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(r#"each client's rows, as in {"a": [0, 2], "b": [1]} or [[0, 2], [1]]"#)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut names = std::collections::HashSet::new();
        while let Some((name, entries)) = map.next_entry::<String, _>()? {
            if !names.insert(name.clone()) {
                return Err(serde::de::Error::custom(format!("two clients are named {name}")));
            }
            self.0.push((name, entries));
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(entries) = list.next_element()? {
            self.0.push((self.0.len().to_string(), entries));
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Row 1 is held out, and row 2 gave two examples.
    fn data() -> Provenance {
        let origins = [(0, None), (2, Some(0)), (2, Some(1)), (3, None)].map(|(row, part)| Origin { row, part });
        Provenance { rows: 4, table: Default::default(), origins: origins.into() }
    }

    #[test]
    fn rows_and_parts_name_examples_and_what_is_written_reads_back() {
        assert_eq!(Holdings::parse("[[3, 1], [2]]", &data()).unwrap().examples, [vec![3], vec![1, 2]]);
        let holdings = Holdings { examples: vec![vec![2, 0], vec![3, 1]], names: vec!["z\"".into(), "a".into()] };
        let read = Holdings::parse(&holdings.to_json(&data().origins).unwrap(), &data()).unwrap();
        assert_eq!((read.examples, read.names), (holdings.examples, holdings.names));
    }

    #[test]
    fn a_file_that_does_not_fit_the_data_is_refused() {
        for (text, expected) in [
            ("[[0], [4]]", "client 1 has row 4, but the training file's rows are 0 to 3"),
            ("[[2], [[2, 1]]]", "row 2 is given twice, to clients 0 and 1"),
            ("[[0], [1]]", "client 1 has no row that is training data"),
            (r#"{"a": [0], "a": [3]}"#, "two clients are named a"),
            ("[[-1]]", "expected a row's number from 0"),
            ("{}", "it has no clients"),
        ] {
            let error = Holdings::parse(text, &data()).err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
