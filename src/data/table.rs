//! Rows with named columns, whatever format they came from.

use std::borrow::Cow;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::line::Line;
use super::settings::Name;
use crate::settings::unknown;

#[derive(Debug, Default, PartialEq)]
pub struct Table {
    pub columns: Vec<String>,
    pub rows: Vec<Row>,
}

#[derive(Debug, PartialEq)]
pub struct Row {
    /// Where the row starts.
    pub line: Line,
    /// `None`, or a short list, where the row lacks a column.
    pub cells: Vec<Option<Value>>,
}

impl Table {
    /// The column of exactly this name or, failing that, of this name in another case or with spaces around it,
    /// or else of this name within a JSON object.
    pub fn column(&self, name: &str) -> Result<usize> {
        let matching = |same: &dyn Fn(&str) -> bool| -> Vec<usize> {
            (0..self.columns.len()).filter(|&index| same(&self.columns[index])).collect()
        };
        let is_inner = |column: &str| column.rsplit_once('.').is_some_and(|(_, inner)| inner == name);
        let rules: [&dyn Fn(&str) -> bool; 3] = [&|column| column == name, &|column| alike(column, name), &is_inner];
        match rules.into_iter().map(matching).find(|found| !found.is_empty()).unwrap_or_default()[..] {
            [index] => Ok(index),
            [] => Err(anyhow!(unknown("column", name, &self.columns))),
            _ => bail!("several columns are named `{name}`; rename all but one"),
        }
    }

    /// Adds another file's rows, each cell under the column of its name.
    pub(super) fn append(&mut self, Self { columns, mut rows }: Self) -> Result<()> {
        if self.columns.is_empty() {
            self.columns.clone_from(&columns);
        }
        if self.columns != columns {
            let added: Vec<String> = columns.iter().filter(|name| !self.has(name)).cloned().collect();
            self.columns.extend(added);
            let places: Vec<usize> = columns.iter().map(|name| self.column(name)).collect::<Result<_>>()?;
            for row in &mut rows {
                let cells = std::mem::replace(&mut row.cells, vec![None; self.columns.len()]);
                places.iter().zip(cells).for_each(|(&place, cell)| row.cells[place] = cell);
            }
        }
        self.rows.extend(rows);
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.columns.iter().any(|column| alike(column, name))
    }

    /// The first of `names` that is a column.
    pub fn first_of(&self, names: &[&str]) -> Option<Name> {
        names.iter().find(|name| self.has(name)).map(|name| Name::from(*name))
    }

    /// The setting `data.key`. If the user left it out, it becomes what `usual` finds among the columns.
    pub fn infer<'a, T>(
        &self,
        key: &str,
        setting: &'a mut Option<T>,
        usual: impl FnOnce() -> Option<T>,
    ) -> Result<&'a T> {
        *setting = setting.take().or_else(usual);
        setting.as_ref().with_context(|| {
            let shown = |column: &String| column.chars().take(30).collect::<String>();
            let columns: Vec<String> = self.columns.iter().take(20).map(shown).collect();
            format!(
                "set `data.{key}` to one of its columns {columns:?}; if it has no header, name them in `data.columns`"
            )
        })
    }

    /// A cell as text. A null is empty.
    pub fn text<'a>(&self, row: &'a Row, column: usize) -> Result<Cow<'a, str>> {
        self.scalar(column, self.cell(row, column)?)
    }

    pub fn holds_list(&self, row: &Row, column: usize) -> bool {
        self.cell(row, column).is_ok_and(Value::is_array)
    }

    /// A cell that holds a list, or text whose items are separated by spaces.
    pub fn list<'a>(&self, row: &'a Row, column: usize) -> Result<Vec<Cow<'a, str>>> {
        match self.cell(row, column)? {
            Value::Array(items) => items.iter().map(|item| self.scalar(column, item)).collect(),
            Value::String(text) if text.starts_with("['") || text.starts_with("[\"") => {
                bail!("`{}` is a list written as text; save the data as JSON Lines", self.columns[column])
            }
            Value::String(text) => Ok(text.split_whitespace().map(Cow::from).collect()),
            Value::Null => Ok(Vec::new()),
            single => Ok(vec![self.scalar(column, single)?]),
        }
    }

    fn cell<'a>(&self, row: &'a Row, column: usize) -> Result<&'a Value> {
        let cell = row.cells.get(column).and_then(Option::as_ref);
        cell.ok_or_else(|| anyhow!("the row has no `{}`; add it or remove the row", self.columns[column]))
    }

    fn scalar<'a>(&self, column: usize, value: &'a Value) -> Result<Cow<'a, str>> {
        match value {
            Value::String(text) => Ok(text.into()),
            Value::Null => Ok("".into()),
            Value::Number(_) | Value::Bool(_) => Ok(value.to_string().into()),
            Value::Array(_) | Value::Object(_) => {
                bail!("`{}` holds a list or an object; choose a column of text", self.columns[column])
            }
        }
    }
}

fn alike(a: &str, b: &str) -> bool {
    a.trim().to_lowercase() == b.trim().to_lowercase()
}
