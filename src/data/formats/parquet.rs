//! Parquet, with the class names and the images that Hugging Face's `datasets` stores in it.

use anyhow::{Context, Result};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::Value;

use super::json::Columns;
use crate::data::Picture;
use crate::data::files::Budget;
use crate::data::{Cell, Line, Table};

const DAMAGED: &str = "it is not a whole Parquet file; fetch it again";

pub fn parse(bytes: Vec<u8>) -> Result<Table> {
    let (mut budget, mut columns) = (Budget::new(bytes.len()), Columns::new(bytes.len()));
    let reader = SerializedFileReader::new(bytes::Bytes::from(bytes)).context(DAMAGED)?;
    let metadata = reader.metadata();
    let least_bytes = |group: &parquet::file::metadata::RowGroupMetaData| {
        group.total_byte_size().max(group.num_rows().saturating_mul(size_of::<Cell>() as i64))
    };
    metadata.row_groups().iter().try_for_each(|group| budget.spend(least_bytes(group) as usize))?;
    let described =
        metadata.file_metadata().key_value_metadata().into_iter().flatten().find(|entry| entry.key == "huggingface");
    let described: Value =
        described.and_then(|entry| serde_json::from_str(entry.value.as_ref()?).ok()).unwrap_or_default();
    let features = described["info"]["features"].as_object().into_iter().flatten();
    let classes = features.filter_map(|(name, feature)| {
        let names = [&feature["names"], &feature["feature"]["names"], &feature[0]["names"]]
            .into_iter()
            .find(|names| names.is_array())?;
        Some((name.clone(), serde_json::from_value(names.clone()).ok()?))
    });
    columns.table.about.classes = classes.collect();

    let (mut encoded, mut image_column) = (Vec::new(), None);
    for (row, number) in reader.get_row_iter(None).context(DAMAGED)?.zip(1..) {
        let mut object = serde_json::Map::new();
        for (name, field) in row.context(DAMAGED)?.into_columns() {
            match image_in(&field) {
                Some(bytes) if *image_column.get_or_insert_with(|| name.clone()) == name => {
                    encoded.push((number, bytes.clone()))
                }
                _ => {
                    let mut value = value_of(&field, &mut budget)?;
                    let names = columns.table.about.classes.get(&name);
                    names
                        .map_or(Ok(()), |names| name_classes(&mut value, names))
                        .with_context(|| format!("row {number}: `{name}`"))?;
                    object.insert(name, value);
                }
            }
        }
        columns.add(Line::of_row(number), object)?;
    }
    let mut table = columns.table;
    if let Some(name) = image_column {
        let mut encoded = encoded.into_iter().peekable();
        table.add_column(&name, |row| {
            let own = encoded.next_if(|(number, _)| *number == row.line.number);
            own.map_or(Cell::Absent, |(_, bytes)| Cell::Picture(Picture::Encoded(bytes.data().to_vec()).into()))
        });
    }
    Ok(table)
}

/// `datasets` keeps an image's file as `{bytes, path}`.
fn image_in(field: &Field) -> Option<&parquet::data_type::ByteArray> {
    match field {
        Field::Group(parts) => {
            parts.get_column_iter().filter(|(name, _)| *name == "bytes").find_map(|(_, part)| image_in(part))
        }
        Field::Bytes(bytes) => {
            image::guess_format(bytes.data()).is_ok_and(|format| format.reading_enabled()).then_some(bytes)
        }
        _ => None,
    }
}

fn value_of(field: &Field, budget: &mut Budget) -> Result<Value> {
    budget.spend(if let Field::Str(text) = field { text.len() } else { 1 })?;
    Ok(match field {
        Field::Null => Value::Null,
        Field::Str(text) => text.as_str().into(),
        Field::Bytes(bytes) => {
            std::str::from_utf8(bytes.data()).map_or_else(|_| serde_json::json!({"bytes": bytes.len()}), Value::from)
        }
        Field::Float(number) => (*number).into(),
        Field::Double(number) => (*number).into(),
        Field::ListInternal(list) => {
            list.elements().iter().map(|item| value_of(item, budget)).collect::<Result<_>>()?
        }
        Field::Group(parts) => Value::Object(
            parts
                .get_column_iter()
                .map(|(name, part)| Ok((name.clone(), value_of(part, budget)?)))
                .collect::<Result<_>>()?,
        ),
        other => other.to_string().parse().unwrap_or_else(|_| other.to_string().into()),
    })
}

/// A row that has no label has -1.
fn name_classes(value: &mut Value, names: &[String]) -> Result<()> {
    match (value.as_i64(), &mut *value) {
        (_, Value::Array(items)) => items.iter_mut().try_for_each(|item| name_classes(item, names))?,
        (Some(..0), _) => *value = Value::Null,
        (Some(class), _) => {
            *value = names
                .get(class as usize)
                .with_context(|| format!("class {class} has no name in the file's metadata"))?
                .as_str()
                .into()
        }
        (None, _) => {}
    }
    Ok(())
}
