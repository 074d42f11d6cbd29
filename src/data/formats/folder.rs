//! Many files as one table. Each row remembers its file, which may be its client.

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::layout::{Entry, Kind, Layout};
use super::{ENCODING_REMEDY, Format, encoding_of, read_file};
use crate::data::Picture;
use crate::data::splits::SPLIT;
use crate::data::{Cell, DataSettings, Line, Remarks, Row, Table};
use crate::settings::decode_leniently;

pub fn read(layout: &Layout, settings: &DataSettings, usual: Option<Format>, remarks: &mut Remarks) -> Result<Table> {
    // Every row points to its file's name, and the data is read once in a process.
    let names =
        Vec::from_iter(layout.entries.iter().map(|entry| &*entry.file.name.to_string_lossy().into_owned().leak()));
    let (mut whole, mut splits) = (Table::default(), Vec::new());
    let classed = |column: &str, cells: Vec<Cell>| {
        let row = |((cell, entry), &name): ((Cell, &Entry), _)| Row {
            line: Line { file: Some(name), ..1.into() },
            cells: vec![cell, entry.folders[0].as_str().into()],
        };
        (
            Table::new([column, "label"], cells.into_iter().zip(&layout.entries).zip(&names).map(row).collect()),
            layout.entries.iter().map(|entry| entry.split).collect(),
        )
    };
    match layout.kind {
        Kind::Images => (whole, splits) = classed("image", layout.entries.iter().map(picture).collect::<Result<_>>()?),
        Kind::Documents if usual != Some(Format::Conll) => {
            (whole, splits) = classed("text", documents(&layout.entries, &names, settings, remarks)?)
        }
        _ => {
            for (Entry { file, split, .. }, &name) in layout.entries.iter().zip(&names) {
                remarks.file = Some(name);
                let mut table = read_file(file, settings, usual, remarks).context(name)?;
                table.rows.iter_mut().for_each(|row| row.line.file = Some(name));
                splits.extend(table.rows.iter().map(|_| *split));
                whole.append(table).context(name)?;
            }
            remarks.file = None;
        }
    }
    if splits.iter().any(Option::is_some) {
        // The files' names say more than a column in them does.
        whole
            .columns
            .iter_mut()
            .filter(|name| name.eq_ignore_ascii_case(SPLIT))
            .for_each(|name| name.push_str(" in the file"));
        let mut splits = splits.into_iter().flatten();
        whole.add_column(SPLIT, |_| splits.next().map_or(Cell::Absent, |split| split.name().into()));
    }
    whole.about.has_clients |= layout.has_clients;
    Ok(whole)
}

fn picture(Entry { file, .. }: &Entry) -> Result<Cell> {
    Ok(Cell::Picture(Box::new(match file.path() {
        Some(path) => Picture::File(path.into()),
        None => Picture::Encoded(file.bytes()?.into_owned()),
    })))
}

/// Texts that were gathered from many writers have many encodings, so a stray byte is counted and refuses nothing.
fn documents(
    entries: &[Entry],
    names: &[&'static str],
    settings: &DataSettings,
    remarks: &mut Remarks,
) -> Result<Vec<Cell>> {
    let encoding = encoding_of(settings)?;
    let decoded = Vec::from_par_iter(
        entries.par_iter().map(|entry| anyhow::Ok(decode_leniently(&entry.file.bytes()?, encoding))),
    );
    let check = |(decoded, &name): (Result<(String, Option<usize>)>, _)| {
        let (text, fault) = decoded.context(name)?;
        if let Some(line) = fault {
            let what = format!(
                "files with bytes that are not {} text, which are read as \u{fffd} ({ENCODING_REMEDY})",
                encoding.name()
            );
            remarks.add(what, Line { file: Some(name), ..line.into() });
        }
        Ok(text.into())
    };
    decoded.into_iter().zip(names).map(check).collect()
}
