//! A folder with one folder of PNG or JPEG images for each class.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use image::imageops::FilterType;
use image::{ImageFormat, ImageReader};
use rayon::prelude::*;

use super::Images;
use super::folder::entries;
use crate::data::Remarks;

const CHANNELS: usize = 3;
const LONGEST_SIDE: usize = 4096;

/// Every image becomes RGB. Given `side`, each is scaled to cover a square of that side, and cropped to it.
pub fn read(folder: &Path, side: Option<usize>, remarks: &mut Remarks) -> Result<Images> {
    ensure!(side.is_none_or(|side| side <= LONGEST_SIDE), "`data.image_size` is over the limit of {LONGEST_SIDE}");
    let (files, labels) = list(folder, remarks)?;
    let shown = |file: &Path| file.strip_prefix(folder).unwrap_or(file).display().to_string();
    let open = |file: &Path| {
        decode(file, side).with_context(|| format!("{} cannot be read; replace or remove it", shown(file)))
    };
    let first = files.first().context("it has no images; it needs one folder of PNG or JPEG files for each class")?;
    let (shape, _) = open(first)?;
    let pixels_of = |file: &PathBuf| {
        let (own @ [_, height, width], pixels) = open(file)?;
        let (file, first) = (shown(file), shown(first));
        let [_, first_height, first_width] = shape;
        ensure!(
            own == shape,
            "{file} is {width}x{height}, but {first} is {first_width}x{first_height}; set `data.image_size`"
        );
        Ok(pixels)
    };
    let decoded: Vec<Result<Vec<u8>>> = files.par_iter().map(pixels_of).collect();
    Ok(Images { shape, pixels: decoded.into_iter().collect::<Result<_>>()?, labels })
}

/// The images' files, and the label of each.
pub fn list(folder: &Path, remarks: &mut Remarks) -> Result<(Vec<PathBuf>, Vec<String>)> {
    let (mut files, mut labels) = (Vec::new(), Vec::new());
    for class in entries(folder)? {
        if !class.is_dir() {
            remarks.add("files left out for being in no class's folder", None);
            continue;
        }
        for file in entries(&class)? {
            if ImageFormat::from_path(&file).is_ok_and(|format| format.reading_enabled()) {
                files.push(file);
                labels.push(class.file_name().unwrap_or_default().to_string_lossy().into_owned());
            } else {
                remarks.add("entries left out for being neither PNG nor JPEG files", None);
            }
        }
    }
    Ok((files, labels))
}

fn decode(file: &Path, side: Option<usize>) -> Result<([usize; 3], Vec<u8>)> {
    let mut image = ImageReader::open(file)?.with_guessed_format()?.decode()?;
    if let Some(side) = side {
        image = image.resize_to_fill(side as u32, side as u32, FilterType::Triangle);
    }
    let image = image.into_rgb8();
    let planes = (0..CHANNELS).flat_map(|channel| image.pixels().map(move |pixel| pixel[channel]));
    Ok(([CHANNELS, image.height() as usize, image.width() as usize], planes.collect()))
}
