//! The binary form of CIFAR-10 and CIFAR-100: each image follows its label or, in CIFAR-100, its coarse and its fine one.

use anyhow::{Context, Result};

use crate::data::files::File;
use crate::data::{Cell, Table};

const SHAPE: [usize; 3] = [3, 32, 32];
const PIXELS: usize = 3 * 32 * 32;

pub fn read(file: &File) -> Result<Table> {
    let bytes = file.bytes()?;
    let fits = |labels: &usize| !bytes.is_empty() && bytes.len().is_multiple_of(PIXELS + labels);
    let labels = [1, 2]
        .into_iter()
        .find(fits)
        .context("it is not a whole binary file of CIFAR's; fetch it again, or set `data.format`")?;
    let listed =
        names_beside(file).map(|names| anyhow::Ok(String::from_utf8(names.bytes()?.into_owned())?)).transpose()?;
    let names = Vec::from_iter(listed.iter().flat_map(|text| text.split_whitespace()).map(String::from));
    let row = |record: &[u8]| {
        let class = record[labels - 1];
        let name = if names.is_empty() { Some(class.to_string()) } else { names.get(usize::from(class)).cloned() };
        let cells = [
            Cell::pixels(SHAPE, record[labels..].to_vec()),
            name.with_context(|| format!("class {class} has no name in the list beside it"))?.into(),
        ];
        Ok(cells.into_iter().chain((labels == 2).then(|| record[0].to_string().into())).collect())
    };
    let rows: Vec<Vec<Cell>> = bytes.chunks(PIXELS + labels).map(row).collect::<Result<_>>()?;
    let mut table = Table::numbered(["image", "label", "coarse_label"][..=labels].to_vec(), rows);
    table.about.classes.extend((!names.is_empty()).then(|| ("label".to_owned(), names)));
    Ok(table)
}

pub fn names_beside(file: &File) -> Option<File> {
    file.beside("batches.meta.txt").or_else(|| file.beside("fine_label_names.txt"))
}
