//! Examples sorted into groups: by class, by a column or by file.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use super::Holdings;
use crate::data::table::CLIENT;
use crate::data::{Label, Name, Provenance, Row, Table};

pub struct Groups {
    /// The group of each example.
    numbers: Vec<u32>,
    names: Vec<String>,
}

impl Groups {
    pub fn to_skew_by(column: Option<&Name>, classes: Option<&[u32]>, data: &Provenance) -> Result<Self> {
        let Some(column) = column else {
            let classes = classes
                .context("this task has no one class for each example; set `column` to the column to skew by")?;
            return Ok(Self { numbers: classes.to_vec(), names: Vec::new() });
        };
        let groups = Self::by_column(column, data)?;
        let (name, values, examples) = (&column.0, groups.names.len(), groups.numbers.len());
        ensure!(values > 1, "every row has the same `{name}`, so there is nothing to skew by");
        if values * 2 > examples {
            log::warn!("partition: `{name}` has {values} values in {examples} examples, so clients will hardly differ");
        }
        Ok(groups)
    }

    pub fn natural(column: Option<&Name>, data: &Provenance) -> Result<Self> {
        let file = |row: &Row| row.line.file.map(String::from);
        let files = || data.origins.iter().map(|origin| file(&data.table.rows[origin.row])).collect::<Option<_>>();
        match column {
            Some(column) => Self::by_column(column, data),
            None if data.table.about.has_clients && data.table.has(CLIENT) => Self::by_column(&CLIENT.into(), data),
            None => files()
                .map(Self::named)
                .context("natural needs a `column`, or a folder with a file for each client in `data.train`"),
        }
    }

    fn by_column(Name(name): &Name, data: &Provenance) -> Result<Self> {
        let table = &data.table;
        let column = table.column(name).context("`column`")?;
        let rows = data.origins.iter().map(|origin| &table.rows[origin.row]);
        let values = |row: &Row| values(table, row, column).with_context(|| format!("`column`: {}", row.line));
        let cells: Vec<Vec<String>> = rows.map(values).collect::<Result<_>>()?;
        let mut counts: HashMap<&String, usize> = HashMap::new();
        cells.iter().flatten().for_each(|value| *counts.entry(value).or_default() += 1);
        // Of a list such as a sentence's tags, the rarest item says the most.
        let rarest = |cell: &Vec<String>| cell.iter().min_by_key(|value| (counts[value], *value)).cloned();
        Ok(Self::named(cells.iter().filter_map(rarest).collect()))
    }

    /// Groups are numbered in the order of their names, in which 2 comes before 10.
    fn named(examples: Vec<String>) -> Self {
        let mut numbers: HashMap<&String, u32> = examples.iter().map(|name| (name, 0)).collect();
        let mut names: Vec<&String> = numbers.keys().copied().collect();
        names.sort_by(|a, b| natord::compare(a, b).then(a.cmp(b)));
        numbers.extend(names.iter().copied().zip(0..));
        Self {
            numbers: examples.iter().map(|name| numbers[name]).collect(),
            names: names.into_iter().cloned().collect(),
        }
    }

    /// The examples of each group that has any, in this `order`.
    pub fn members(&self, order: &[u32]) -> Vec<Vec<u32>> {
        let mut members = vec![Vec::new(); self.numbers.iter().max().map_or(0, |last| *last as usize + 1)];
        order.iter().for_each(|&example| members[self.numbers[example as usize] as usize].push(example));
        members.retain(|members| !members.is_empty());
        members
    }

    /// Each group is a client.
    pub fn holdings(self) -> Holdings {
        Holdings { examples: self.members(&Vec::from_iter(0..self.numbers.len() as u32)), names: self.names }
    }
}

/// A cell's items, of which there is at least one, each spelt as a label would be.
fn values(table: &Table, row: &Row, column: usize) -> Result<Vec<String>> {
    let items = if table.holds_list(row, column) { table.list(row, column)? } else { vec![table.text(row, column)?] };
    let names: Vec<String> =
        items.iter().map(|item| Label::new(item, None).name).filter(|name| !name.is_empty()).collect();
    ensure!(!names.is_empty(), "`{}` is empty; fill it in or remove the row", table.columns[column]);
    Ok(names)
}
