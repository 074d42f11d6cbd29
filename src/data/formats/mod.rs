//! One file for each format. Each gives a table.

mod cifar;
mod conll;
mod delimited;
mod fednlp;
mod folder;
mod hdf5;
mod idx;
mod json;
mod layout;
mod leaf;
mod nested;
mod parquet;
mod play;
#[cfg(test)]
mod properties;
pub mod yolo;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use encoding_rs::{Encoding, UTF_8};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::layout::Layout;
use super::files::{self, File, Found};
use super::{DataSettings, Remarks, Row, Table};
use crate::settings::decode;

/// Refused by name, since a task's usual format would misread them.
const UNREAD_EXTENSIONS: [&str; 13] =
    ["7z", "arrow", "bz2", "npy", "npz", "pkl", "tar", "tgz", "xls", "xlsx", "xz", "zip", "zst"];
const ENCODING_REMEDY: &str = "set `data.encoding` to the file's own, such as windows-1252 or utf-16";

/// The `data.format` choice.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Csv,
    Tsv,
    Json,
    Jsonl,
    Parquet,
    Hdf5,
    Conll,
    Conllu,
    Text,
    Play,
    Idx,
    Cifar,
    Images,
    Yolo,
}

/// Reads all that a path stands for. `usual` is the task's format for a file whose name gives none.
pub fn read_table(path: &Path, settings: &DataSettings, usual: Option<Format>, remarks: &mut Remarks) -> Result<Table> {
    if settings.format == Some(Format::Yolo) {
        return yolo::read(&files::localise(path)?, remarks);
    }
    match files::find(&files::localise(path)?)? {
        Found::One(file) => read_file(&file, settings, usual, remarks),
        Found::Many(files) => {
            folder::read(&Layout::of(files, path, settings, usual, remarks)?, settings, usual, remarks)
        }
    }
}

/// The files whose bytes [`read_table`] takes for `path`, and the path within which their names count.
pub fn files_of(path: &Path, settings: &DataSettings) -> Result<(Vec<PathBuf>, PathBuf)> {
    let local = files::localise(path)?;
    if settings.format == Some(Format::Yolo) {
        return yolo::files_of(&local);
    }
    if files::is_archive(&local) {
        return Ok((vec![local.clone()], local));
    }
    let read = match files::find(&local)? {
        Found::One(file) => vec![file],
        Found::Many(files) => Vec::from_iter(
            Layout::of(files, path, settings, None, &mut Remarks::default())?
                .entries
                .into_iter()
                .map(|entry| entry.file),
        ),
    };
    let with_companion = |file: File| {
        let companion = match Format::of(&file, settings) {
            Some(Format::Idx) => idx::labels_beside(&file).ok(),
            Some(Format::Cifar) => cifar::names_beside(&file),
            _ => None,
        };
        [Some(file), companion].into_iter().filter_map(|file| file?.path())
    };
    Ok((read.into_iter().flat_map(with_companion).collect(), files::fixed_part(&local).to_owned()))
}

fn read_file(file: &File, settings: &DataSettings, usual: Option<Format>, remarks: &mut Remarks) -> Result<Table> {
    if settings.format.is_none() && UNREAD_EXTENSIONS.contains(&&*file.extension()) {
        bail!("{} files are not read; unpack it, or save the data as CSV, JSON Lines or Parquet", file.extension());
    }
    let format = Format::of(file, settings)
        .or(usual)
        .context("its name does not give its format; set `data.format`, such as csv or jsonl")?;
    let columns: Option<Vec<String>> =
        settings.columns.as_ref().map(|names| names.iter().map(|name| name.0.clone()).collect());
    let text = || decode(&file.bytes()?, encoding_of(settings)?, ENCODING_REMEDY);
    match format {
        Format::Csv => delimited::parse(&text()?, b',', columns, remarks),
        Format::Tsv => match text()? {
            text if (settings.format, usual) == (None, Some(Format::Conll)) && conll::has_a_word_a_line(&text) => {
                conll::parse(&text, columns)
            }
            text => delimited::parse(&text, b'\t', columns, remarks),
        },
        Format::Json | Format::Jsonl => {
            text().and_then(|text| leaf::parse(&text).unwrap_or_else(|| json::parse(&text)))
        }
        Format::Parquet => parquet::parse(file.bytes()?.into_owned()),
        Format::Hdf5 => hdf5::parse(file.bytes()?.into_owned(), settings, remarks),
        Format::Conll => conll::parse(&text()?, columns),
        Format::Conllu => conll::parse_universal(&text()?),
        Format::Text => {
            let (text, mut table) = (text()?, Table::new(["text"], Vec::new()));
            table.about.lines = Some(text.lines().count());
            table.rows.push(Row { line: 1.into(), cells: vec![text.into()] });
            Ok(table)
        }
        Format::Play => play::parse(&text()?),
        Format::Idx => idx::read(file),
        Format::Cifar => cifar::read(file),
        Format::Images | Format::Yolo => bail!("images need a folder, with a folder in it for each class"),
    }
}

impl Format {
    fn of(file: &File, settings: &DataSettings) -> Option<Self> {
        settings.format.or(match &*file.extension() {
            "csv" => Some(Self::Csv),
            "tsv" => Some(Self::Tsv),
            "json" => Some(Self::Json),
            "jsonl" | "ndjson" => Some(Self::Jsonl),
            "parquet" | "pq" => Some(Self::Parquet),
            "h5" | "hdf5" => Some(Self::Hdf5),
            "conll" => Some(Self::Conll),
            "conllu" => Some(Self::Conllu),
            "ubyte" | "idx" => Some(Self::Idx),
            "bin" => Some(Self::Cifar),
            "png" | "jpg" | "jpeg" => Some(Self::Images),
            _ => None,
        })
    }
}

fn encoding_of(settings: &DataSettings) -> Result<&'static Encoding> {
    let known = |name: &String| {
        Encoding::for_label(name.as_bytes()).with_context(|| format!("`data.encoding`: `{name}` is not an encoding"))
    };
    settings.encoding.as_ref().map_or(Ok(UTF_8), known)
}

/// Turns byte offsets, which must not decrease, into line numbers.
struct Lines<'a> {
    text: &'a str,
    offset: usize,
    line: usize,
}

impl<'a> Lines<'a> {
    fn of(text: &'a str) -> Self {
        Self { text, offset: 0, line: 1 }
    }

    /// The line of the first byte from `offset` on that is no line break.
    fn at(&mut self, offset: usize) -> usize {
        let offset = self.text.len() - self.text[offset..].trim_start_matches('\n').len();
        self.line += self.text[self.offset..offset].matches('\n').count();
        self.offset = offset;
        self.line
    }
}
