//! JSON Lines, and JSON files that hold a list of objects. Each is often saved under the other's extension.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value};

use super::{Lines, nested};
use crate::data::files::Budget;
use crate::data::{Cell, Line, Row, Table};

/// An object whose keys differ in every row would otherwise make each row as long as the file.
const MOST_COLUMNS_FOR_INNER: usize = 64;

pub fn parse(text: &str) -> Result<Table> {
    let records: serde_json::Result<Vec<&RawValue>> = match text.trim_start().starts_with('[') {
        true => serde_json::from_str(text),
        false => Deserializer::from_str(text).into_iter().collect(),
    };
    let records = records.map_err(|error| anyhow!("it is not valid JSON: {error}; mend or remove that row"))?;
    let (mut columns, mut lines) = (Columns::new(text.len()), Lines::of(text));
    for record in records {
        let line = lines.at(record.get().as_ptr().addr() - text.as_ptr().addr());
        let object = match serde_json::from_str(record.get()) {
            Ok(Value::Object(object)) => object,
            Ok(_) => bail!("line {line}: each row must be an object, such as {{\"text\": ..., \"label\": ...}}"),
            Err(error) => bail!("line {line}: the row is not valid JSON ({error} of the row); mend or remove it"),
        };
        let rows = nested::rows_of(object).with_context(|| format!("line {line}"))?;
        rows.into_iter().try_for_each(|object| columns.add(line.into(), object))?;
    }
    ensure!(!columns.table.rows.is_empty(), "it has no rows");
    Ok(columns.table)
}

/// Makes a table of objects.
pub struct Columns {
    pub table: Table,
    numbers: HashMap<String, usize>,
    budget: Budget,
}

impl Columns {
    /// For a file of this many bytes.
    pub fn new(bytes: usize) -> Self {
        Self { table: Table::default(), numbers: HashMap::new(), budget: Budget::new(bytes) }
    }

    pub fn add(&mut self, line: Line, object: Map<String, Value>) -> Result<()> {
        let Self { table, numbers, budget } = self;
        // An object's own entries are columns too, such as `answers.text`.
        let inner = |(key, value): (&String, &Value)| {
            let entries = value.as_object().into_iter().flatten().filter(|(_, value)| !value.is_object());
            Vec::from_iter(entries.map(|(inner, value)| (format!("{key}.{inner}"), value.clone())))
        };
        let mut inner: Vec<(String, Value)> = object.iter().flat_map(inner).collect();
        inner.retain(|(key, _)| table.columns.len() < MOST_COLUMNS_FOR_INNER || numbers.contains_key(key));
        let mut cells = Vec::with_capacity(inner.len() + object.len());
        for (key, value) in inner.into_iter().chain(object) {
            let column = *numbers.entry(key).or_insert_with_key(|key: &String| {
                table.columns.push(key.clone());
                table.columns.len() - 1
            });
            cells.resize(cells.len().max(column + 1), Cell::Absent);
            cells[column] = value.into();
        }
        budget
            .spend(size_of_val(&cells[..]))
            .ok()
            .with_context(|| format!("{line}: its rows have too many different keys; give all the same"))?;
        table.rows.push(Row { line, cells });
        Ok(())
    }
}
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_and_lines_give_the_same_rows_whatever_the_keys_order() {
        let list = parse("[{\"a\": 1, \"b\": \"x\"},\n\n {\"b\": \"y\"}]").unwrap();
        assert_eq!(list, parse("{\"a\": 1, \"b\": \"x\"}\n\n{\"b\": \"y\"}\n").unwrap());
        assert_eq!(list.text(&list.rows[1], 1).unwrap(), "y");
        assert!(list.text(&list.rows[1], 0).unwrap_err().to_string().starts_with("the row has no `a`"));
        assert_eq!(list.rows[1].line.number, 3);
    }

    #[test]
    fn broken_json_is_reported_with_its_line() {
        assert!(parse("{\"a\": 1}\n{\"a\": 2,}\n").unwrap_err().to_string().contains("line 2"));
        assert!(parse("[\n1]").unwrap_err().to_string().starts_with("line 2: each row must be an object"));
    }
}
