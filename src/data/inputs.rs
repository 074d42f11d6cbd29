//! What a model that reads no text takes of a table: its images, or its numeric columns.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rayon::prelude::*;
use serde_json::Value;

use super::cell::{Array, Cell, Values};
use super::pictures::Frame;
use super::table::CLIENT;
use super::{DataSettings, Name, Row, Table};
use super::{Framing, Picture};

/// They number or name the rows, or say where they belong.
const USUAL_IGNORED: [&str; 7] = ["", "unnamed: 0", "id", "idx", "index", CLIENT, "split"];
/// MNIST's and CIFAR's.
const USUAL_SHAPES: [[usize; 3]; 2] = [[1, 28, 28], [3, 32, 32]];

/// Reads the files of one data set alike.
pub struct Inputs {
    /// Both are the first file's, unless a saved model has them.
    pub shape: Option<[usize; 3]>,
    /// `None` for bytes.
    pub columns: Option<Vec<String>>,
    /// Present if images are scaled.
    pub framing: Option<Framing>,
}

impl Inputs {
    /// One for each row. Arrays are taken out of the table.
    pub fn read(&mut self, table: &mut Table, data: &mut DataSettings, label: &Name) -> Result<Vec<Values>> {
        let arrays = match table.array_column() {
            Some(column) => self.take_arrays(table, column, data)?,
            None => self.parse_columns(table, data, label)?,
        };
        ensure!(
            data.image_size.is_none() || self.columns.is_none(),
            "`data.image_size` is for images, and it has numbers"
        );
        let Some(first) = arrays.first() else { return Ok(Vec::new()) };
        let is_flat = |shape: [usize; 3]| shape[1..] == [1, 1];
        if is_flat(first.shape) && self.shape.is_none() {
            data.shape =
                data.shape.or(USUAL_SHAPES.into_iter().find(|shape| shape.iter().product::<usize>() == first.shape[0]));
        }
        let shape = *self.shape.get_or_insert(data.shape.unwrap_or(first.shape));
        let check = |(Array { shape: own, values }, row): (Array, &Row)| {
            let (line, count) = (row.line, shape.iter().try_fold(1, |count: usize, size| count.checked_mul(*size)));
            ensure!(
                !is_flat(own) || Some(own[0]) == count,
                "{line} has {} numbers, which do not fill the shape {shape:?}",
                own[0]
            );
            ensure!(
                is_flat(own) || own == shape,
                "{line}: its image is {own:?}, and the training images are {shape:?}; set `data.image_size`"
            );
            match &values {
                Values::Bytes(_) | Values::Picture(_) => {
                    ensure!(self.columns.is_none(), "it has images, and the training data has numbers")
                }
                Values::Numbers(_) if self.columns.is_none() => {
                    bail!("it has numbers, and the training data has images")
                }
                Values::Numbers(numbers) => {
                    ensure!(numbers.iter().all(|number| number.is_finite()), "{line} has a number that is not finite")
                }
            }
            Ok(values)
        };
        arrays.into_iter().zip(&table.rows).map(check).collect()
    }

    fn take_arrays(&mut self, table: &mut Table, column: usize, data: &DataSettings) -> Result<Vec<Array>> {
        let name = &table.columns[column];
        let lacks = |row: &Row| anyhow!("{}: the row has no `{name}`; add it or remove the row", row.line);
        let needs_decoding = match &table.rows[0].cells[column] {
            Cell::Array(array) => self.framing.is_some() && matches!(array.values, Values::Bytes(_)),
            _ => true,
        };
        if needs_decoding {
            let take = |row: &mut Row| match row.cells.get_mut(column).map(std::mem::take) {
                Some(Cell::Picture(picture)) => Ok(*picture),
                Some(Cell::Array(array)) => match array.values {
                    Values::Bytes(bytes) => Ok(Picture::Pixels(array.shape, bytes)),
                    _ => bail!("{} has numbers, and the first row has an image", row.line),
                },
                _ => Err(lacks(row)),
            };
            let frame = Frame {
                channels: self.shape.map(|shape| shape[0]),
                size: data.image_side()?.map(|side| [side; 2]).or(self.shape.map(|[_, height, width]| [height, width])),
                framing: self.framing,
                is_lazy: data.lazy,
            };
            return frame.arrays(table.rows.iter_mut().map(take).collect::<Result<_>>()?, &table.rows);
        }
        let take = |row: &mut Row| match row.cells.get_mut(column).map(std::mem::take) {
            Some(Cell::Array(array)) => Ok(*array),
            _ => Err(lacks(row)),
        };
        let arrays: Vec<Array> = table.rows.iter_mut().map(take).collect::<Result<_>>()?;
        if self.shape.is_none() && matches!(arrays[0].values, Values::Numbers(_)) {
            self.columns = Some(vec![name.clone()]);
        }
        Ok(arrays)
    }

    fn parse_columns(&mut self, table: &Table, data: &mut DataSettings, Name(label): &Name) -> Result<Vec<Array>> {
        if self.shape.is_none() {
            let is_usual = |name: &&String| {
                USUAL_IGNORED.contains(&&*name.to_lowercase())
                    || data.partition_column.as_ref().is_some_and(|column| column.0 == **name)
            };
            let usual = Vec::from_iter(table.columns.iter().filter(is_usual).map(|name| Name(name.clone())));
            let ignored = data
                .ignore
                .iter()
                .flatten()
                .chain(&usual)
                .map(|Name(name)| table.column(name).context("`data.ignore`"));
            let ignored: Vec<usize> = ignored.chain([table.column(label)]).collect::<Result<_>>()?;
            let kept = table.columns.iter().enumerate().filter(|(column, _)| !ignored.contains(column));
            self.columns = Some(kept.map(|(_, name)| name.clone()).collect());
        }
        let names = self.columns.as_ref().context("it is a table, and the model was trained on images")?;
        ensure!(!names.is_empty(), "it has no columns but its labels; check its delimiter");
        let places: HashMap<&String, usize> = table.columns.iter().zip(0..).collect();
        ensure!(places.len() == table.columns.len(), "several columns have the same name; rename all but one");
        let columns: Vec<usize> = names
            .iter()
            .map(|name| places.get(name).map_or_else(|| table.column(name), |&place| Ok(place)))
            .collect::<Result<_>>()?;
        let texts =
            || table.rows.iter().flat_map(|row| columns.iter().filter_map(|&column| row.cells.get(column)?.as_str()));
        let has_decimal_commas = texts().any(is_surely_decimal_comma);
        let of_row = |row: &Row| {
            let mut numbers = Vec::with_capacity(columns.len());
            for &column in &columns {
                let cell = table.cell(row, column)?;
                append(cell, has_decimal_commas, &mut numbers)
                    .with_context(|| no_number(cell, &table.columns[column]))?;
            }
            anyhow::Ok(Array { shape: [numbers.len(), 1, 1], values: Values::Numbers(numbers) })
        };
        Vec::from_par_iter(table.rows.par_iter().map(|row| of_row(row).context(row.line))).into_iter().collect()
    }
}

/// `1,234` might have a separator of thousands.
fn is_surely_decimal_comma(text: &str) -> bool {
    text.trim().trim_start_matches('-').split_once(',').is_some_and(|(whole, rest)| {
        format!("{whole}.{rest}").parse::<f32>().is_ok()
            && (rest.len() != 3 || whole.len() > 3 || whole.starts_with('0'))
    })
}

fn append(cell: &Cell, has_decimal_commas: bool, numbers: &mut Vec<f32>) -> Option<()> {
    fn flatten(value: &Value, numbers: &mut Vec<f32>) -> Option<()> {
        match value {
            Value::Array(items) => items.iter().try_for_each(|item| flatten(item, numbers)),
            _ => value.as_f64().map(|number| numbers.push(number as f32)),
        }
    }
    let Some(text) = cell.as_str().map(str::trim) else { return flatten(cell.nested()?, numbers) };
    let truth = || ["false", "true"].iter().position(|name| name.eq_ignore_ascii_case(text)).map(|value| value as f32);
    let number = match has_decimal_commas {
        true if text.contains('.') => None,
        true => text.replace(',', ".").parse().ok(),
        false => text.parse().ok(),
    };
    number.or_else(truth).filter(|number: &f32| number.is_finite()).map(|number| numbers.push(number))
}

fn no_number(cell: &Cell, column: &str) -> String {
    match cell.as_str().map(str::trim) {
        Some(text) if text.is_empty() || ["nan", "na", "n/a", "?"].contains(&&*text.to_lowercase()) => {
            format!("`{column}` has no value; fill it in, remove the row, or list the column in `data.ignore`")
        }
        Some(text) if text.replace([',', '.', ' '], "").parse::<f32>().is_ok() => {
            format!(
                "`{column}` is `{text}`; save the numbers with one kind of decimal mark, and no separator of thousands"
            )
        }
        _ => format!(
            "`{column}` is no number, and this model reads images or numbers; list the column in `data.ignore`, or name a pretrained model"
        ),
    }
}
