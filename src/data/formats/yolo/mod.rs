//! YOLO's data sets: a YAML file that names the classes and each split's images, and a text file of boxes for each image.

mod description;
mod labels;
mod listing;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rayon::prelude::*;
use serde_json::json;

use self::listing::{Image, Listing};
use crate::data::splits::SPLIT;
use crate::data::{Bounds, Cell, Line, Picture, Remarks, Row, Scene, Table};

/// The column of each image's classes.
pub const CLASSES: &str = "classes";
const COLUMNS: [&str; 6] = ["image", CLASSES, "boxes", "file", "folder", SPLIT];

/// `path` is the YAML file or its folder, a folder of images, or a text file that lists images.
pub(super) fn read(path: &Path, remarks: &mut Remarks) -> Result<Table> {
    let Listing { images, names, root, has_keypoints, remarks: passed_over, .. } = Listing::of(path)?;
    passed_over.into_iter().for_each(|what| remarks.add(what, None));
    // Every row points to its file's name, and the data is read once in a process.
    let name_of = |path: &Path| &*path.strip_prefix(&root).unwrap_or(path).to_string_lossy().into_owned().leak();
    let (mut rows, mut first_unlabelled) = (Vec::new(), None);
    for Image { path, labels, split } in &images {
        let (mut classes, mut boxes, line) =
            (Vec::new(), Vec::new(), Line { file: Some(name_of(labels.as_ref().unwrap_or(path))), ..1.into() });
        match labels {
            None => {
                let first = first_unlabelled.get_or_insert_with(|| name_of(path));
                remarks.add(format!("images with no label file, and so no objects (such as {first})"), None);
            }
            Some(file) => {
                remarks.file = Some(name_of(file));
                for (class, bounds) in labels::read(file, names.len(), has_keypoints, remarks)? {
                    classes.push(names.get(class).cloned().unwrap_or_else(|| class.to_string()));
                    boxes.push(bounds);
                }
            }
        }
        let folder = path.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
        let cells = vec![
            Cell::Picture(Picture::File(path.into()).into()),
            json!(classes).into(),
            json!(boxes).into(),
            name_of(path).into(),
            (*folder).into(),
            split.name().into(),
        ];
        rows.push(Row { line, cells });
    }
    remarks.file = None;
    let mut table = Table::new(COLUMNS, rows);
    table.about.classes.extend((!names.is_empty()).then(|| (CLASSES.to_owned(), names)));
    Ok(table)
}

/// Each row's scene, with its objects' classes.
pub fn scenes(table: &Table) -> Result<Vec<(Scene, Vec<String>)>> {
    let of_row = |row: &Row| {
        let [Cell::Picture(picture), Cell::Nested(classes), Cell::Nested(boxes), ..] = &row.cells[..] else {
            unreachable!("the table is one of these")
        };
        let [_, height, width] = picture.shape().with_context(|| picture.complaint())?;
        let (size, shares) = ([width as u32, height as u32], serde_json::from_value::<Vec<Bounds>>((**boxes).clone())?);
        let in_pixels = |Bounds(shares)| Bounds(std::array::from_fn(|edge| shares[edge] * size[edge % 2] as f32));
        let scene = Scene { picture: (**picture).clone(), size, boxes: shares.into_iter().map(in_pixels).collect() };
        Ok((scene, serde_json::from_value((**classes).clone())?))
    };
    Vec::from_par_iter(table.rows.par_iter().map(of_row)).into_iter().collect()
}

/// The files that [`read`] takes, and the folder within which their names count.
pub(super) fn files_of(path: &Path) -> Result<(Vec<PathBuf>, PathBuf)> {
    let Listing { images, description, root, .. } = Listing::of(path)?;
    let files = images.into_iter().flat_map(|image| [Some(image.path), image.labels]).chain([description]);
    Ok((files.flatten().collect(), root))
}
