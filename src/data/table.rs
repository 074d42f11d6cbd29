//! Rows with named columns, whatever format they came from.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::cell::Cell;
use super::line::Line;
use super::settings::Name;
use crate::settings::unknown;

/// The column that says whose a row is, in data that has its own clients.
pub const CLIENT: &str = "client";

#[derive(Debug, Default, PartialEq)]
pub struct Table {
    pub columns: Vec<String>,
    pub rows: Vec<Row>,
    pub about: About,
}

/// What a file says besides its rows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct About {
    /// By column: its classes, in order.
    pub classes: BTreeMap<String, Vec<String>>,
    /// Whether each row has a client: in the column [`CLIENT`], or else by its file.
    pub has_clients: bool,
    /// Of plain text, whose one row is the whole file.
    pub lines: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub struct Row {
    /// Where the row starts.
    pub line: Line,
    /// It may end before the last column.
    pub cells: Vec<Cell>,
}

impl Table {
    pub fn new(columns: impl IntoIterator<Item = impl Into<String>>, rows: Vec<Row>) -> Self {
        Self { columns: columns.into_iter().map(Into::into).collect(), rows, about: About::default() }
    }

    /// From a file that has no lines.
    pub(super) fn numbered(
        columns: impl IntoIterator<Item = impl Into<String>>,
        rows: impl IntoIterator<Item = Vec<Cell>>,
    ) -> Self {
        Self::new(
            columns,
            rows.into_iter().zip(1..).map(|(cells, number)| Row { line: Line::of_row(number), cells }).collect(),
        )
    }

    /// The classes that the file gives for a column, if it does.
    pub fn classes_of(&self, Name(name): &Name) -> Option<&Vec<String>> {
        self.about.classes.get(&self.columns[self.column(name).ok()?])
    }

    /// The first column that holds images or other arrays.
    pub fn array_column(&self) -> Option<usize> {
        self.rows.first()?.cells.iter().position(|cell| matches!(cell, Cell::Array(_) | Cell::Picture(_)))
    }

    pub(super) fn add_column(&mut self, name: &str, mut cell: impl FnMut(&Row) -> Cell) {
        for row in &mut self.rows {
            let added = cell(row);
            row.cells.resize(self.columns.len(), Cell::Absent);
            row.cells.reserve_exact(1);
            row.cells.push(added);
        }
        self.columns.push(name.to_owned());
    }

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
    pub(super) fn append(&mut self, Self { columns, mut rows, about }: Self) -> Result<()> {
        self.about.has_clients |= about.has_clients;
        about.classes.into_iter().for_each(|(column, names)| _ = self.about.classes.entry(column).or_insert(names));
        if self.columns.is_empty() {
            self.columns.clone_from(&columns);
        }
        if self.columns != columns {
            let added: Vec<String> = columns.iter().filter(|name| !self.has(name)).cloned().collect();
            self.columns.extend(added);
            let places: Vec<usize> = columns.iter().map(|name| self.column(name)).collect::<Result<_>>()?;
            for row in &mut rows {
                let cells = std::mem::replace(&mut row.cells, vec![Cell::Absent; self.columns.len()]);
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
        ensure!(
            setting.is_some() || key == "label" || self.array_column().is_none(),
            "it holds images or numbers, and the model reads text; use a model such as mlp or cnn"
        );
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
        self.cell(row, column)?.as_str().map(Cow::from).with_context(|| self.is_no_text(column))
    }

    pub fn holds_list(&self, row: &Row, column: usize) -> bool {
        row.cells.get(column).and_then(Cell::nested).is_some_and(Value::is_array)
    }

    /// A cell that holds a list, or text whose items are separated by spaces.
    pub fn list<'a>(&self, row: &'a Row, column: usize) -> Result<Vec<Cow<'a, str>>> {
        let item = |item: &'a Value| match item {
            Value::String(text) => Ok(text.into()),
            Value::Null => Ok("".into()),
            Value::Number(_) | Value::Bool(_) => Ok(item.to_string().into()),
            Value::Array(_) | Value::Object(_) => bail!(self.is_no_text(column)),
        };
        match self.cell(row, column)? {
            Cell::Text(text) if text.starts_with("['") || text.starts_with("[\"") => {
                bail!("`{}` is a list written as text; save the data as JSON Lines", self.columns[column])
            }
            Cell::Text(text) => Ok(text.split_whitespace().map(Cow::from).collect()),
            other => other
                .nested()
                .and_then(Value::as_array)
                .with_context(|| self.is_no_text(column))?
                .iter()
                .map(item)
                .collect(),
        }
    }

    pub(super) fn cell<'a>(&self, row: &'a Row, column: usize) -> Result<&'a Cell> {
        let cell = row.cells.get(column).filter(|cell| **cell != Cell::Absent);
        cell.ok_or_else(|| anyhow!("the row has no `{}`; add it or remove the row", self.columns[column]))
    }

    fn is_no_text(&self, column: usize) -> String {
        format!("`{}` holds a list, an object or an image; choose a column of text", self.columns[column])
    }
}

fn alike(a: &str, b: &str) -> bool {
    a.trim().to_lowercase() == b.trim().to_lowercase()
}
