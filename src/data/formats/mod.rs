//! One file for each format.

mod conll;
mod delimited;
mod folder;
mod idx;
mod image_folder;
mod json;
mod nested;
mod play;

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use flate2::read::MultiGzDecoder;
use serde::{Deserialize, Serialize};

use super::remarks::Remarks;
use super::settings::DataSettings;
use super::table::{Row, Table};
use crate::settings::decode;

/// Refused by name, since a task's usual format would misread them.
const UNREAD_EXTENSIONS: [&str; 10] = ["arrow", "conllu", "h5", "hdf5", "parquet", "tar", "tgz", "xls", "xlsx", "zip"];

/// The `data.format` choice.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Csv,
    Tsv,
    Json,
    Jsonl,
    Conll,
    Text,
    Play,
    Idx,
    Images,
}

pub enum Rows {
    Table(Table),
    Images(Images),
}

/// Labelled images of one size.
pub struct Images {
    /// Channels, height and width, which is also the order of each image's bytes.
    pub shape: [usize; 3],
    pub pixels: Vec<Vec<u8>>,
    pub labels: Vec<String>,
}

impl Rows {
    pub fn table(&self) -> Result<&Table> {
        match self {
            Self::Table(table) => Ok(table),
            Self::Images(_) => bail!("it holds images, and this task and model need text"),
        }
    }

    pub(super) fn count(&self) -> usize {
        match self {
            Self::Table(table) => table.rows.len(),
            Self::Images(images) => images.labels.len(),
        }
    }
}

/// Reads a file or folder. `usual` is the task's format for a file whose name gives none.
pub(super) fn read(path: &Path, settings: &DataSettings, usual: Option<Format>, remarks: &mut Remarks) -> Result<Rows> {
    std::fs::metadata(path).context("cannot read it")?;
    if is_folder_of_files(path, settings) {
        let table = |file: &Path, remarks: &mut Remarks| match read(file, settings, usual, remarks)? {
            Rows::Table(table) => Ok(table),
            Rows::Images(_) => bail!("it holds images; name that file, and not its folder"),
        };
        return folder::read(&folder::list(path, settings, remarks)?, remarks, table).map(Rows::Table);
    }
    if settings.format.is_none() && UNREAD_EXTENSIONS.contains(&&*extension(path)) {
        bail!("{} files are not read; save the data as CSV, JSON Lines or CoNLL", extension(path));
    }
    let format = settings.format.or(Format::named_by(path)).or(usual).context(
        "its name does not give its format; set `data.format` to csv, tsv, json, jsonl, conll, text, play, idx or images",
    )?;
    ensure!(
        settings.image_size.is_none() || format == Format::Images,
        "`data.image_size` is only for folders of images"
    );
    let columns: Option<Vec<String>> =
        settings.columns.as_ref().map(|names| names.iter().map(|name| name.0.clone()).collect());
    let text = || read_text(path, settings.encoding.as_deref());
    Ok(match format {
        Format::Csv => Rows::Table(delimited::parse(&text()?, b',', columns, remarks)?),
        Format::Tsv => Rows::Table(match text()? {
            text if (settings.format, usual) == (None, Some(Format::Conll)) && conll::has_a_word_a_line(&text) => {
                conll::parse(&text, columns)?
            }
            text => delimited::parse(&text, b'\t', columns, remarks)?,
        }),
        Format::Json | Format::Jsonl => Rows::Table(json::parse(&text()?)?),
        Format::Conll => Rows::Table(conll::parse(&text()?, columns)?),
        Format::Text => Rows::Table(Table {
            columns: vec!["text".into()],
            rows: vec![Row { line: 1.into(), cells: vec![Some(text()?.into())] }],
        }),
        Format::Play => Rows::Table(play::parse(&text()?)?),
        Format::Idx => Rows::Images(idx::read(path)?),
        Format::Images => Rows::Images(image_folder::read(path, settings.image_size.map(usize::from), remarks)?),
    })
}

/// A file of text on its own.
pub fn read_table(path: &Path, settings: &DataSettings, usual: Option<Format>) -> Result<Table> {
    match read(path, settings, usual, &mut Remarks::default())? {
        Rows::Table(table) => Ok(table),
        Rows::Images(_) => bail!("it holds images, and text is needed"),
    }
}

/// The files whose bytes [`read`] takes for `path`.
pub fn files_of(path: &Path, settings: &DataSettings) -> Result<Vec<PathBuf>> {
    Ok(match settings.format.or(Format::named_by(path)) {
        _ if is_folder_of_files(path, settings) => folder::list(path, settings, &mut Remarks::default())?,
        Some(Format::Images) => image_folder::list(path, &mut Remarks::default())?.0,
        Some(Format::Idx) => vec![path.to_owned(), idx::labels_beside(path)?],
        _ => vec![path.to_owned()],
    })
}

/// Any other folder has a folder of images for each class.
fn is_folder_of_files(path: &Path, settings: &DataSettings) -> bool {
    let is_table = |entry: &PathBuf| !entry.is_dir() && image::ImageFormat::from_path(entry).is_err();
    let has_only_tables =
        || folder::entries(path).is_ok_and(|entries| !entries.is_empty() && entries.iter().all(is_table));
    path.is_dir() && settings.format.map_or_else(has_only_tables, |format| format != Format::Images)
}

impl Format {
    fn named_by(path: &Path) -> Option<Self> {
        if path.is_dir() {
            return Some(Self::Images);
        }
        match &*extension(path) {
            "csv" => Some(Self::Csv),
            "tsv" => Some(Self::Tsv),
            "json" => Some(Self::Json),
            "jsonl" | "ndjson" => Some(Self::Jsonl),
            "conll" => Some(Self::Conll),
            "ubyte" | "idx" => Some(Self::Idx),
            _ => None,
        }
    }
}

/// In lower case, and before any `.gz`. MNIST's files end in `-ubyte`.
fn extension(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.trim_end_matches(".gz").rsplit_once(['.', '-']).map(|(_, extension)| extension.to_owned()).unwrap_or_default()
}

fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).context("cannot read it")?;
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz")) {
        return Ok(bytes);
    }
    let mut unpacked = Vec::new();
    MultiGzDecoder::new(&bytes[..])
        .read_to_end(&mut unpacked)
        .context("it is not a whole gzip file; fetch it again")?;
    Ok(unpacked)
}

fn read_text(path: &Path, encoding: Option<&str>) -> Result<String> {
    let known = |name: &str| {
        Encoding::for_label(name.as_bytes()).ok_or_else(|| anyhow!("`data.encoding`: `{name}` is not an encoding"))
    };
    let remedy = "set `data.encoding` to the file's own, such as windows-1252 or utf-16";
    decode(&read_bytes(path)?, encoding.map_or(Ok(UTF_8), known)?, remedy)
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
