//! PNG and JPEG.

use std::io::Cursor;
use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use image::imageops::FilterType;
use image::{DynamicImage, ImageReader, Limits};
use rayon::prelude::*;

use super::layout::Entry;
use crate::data::Cell;

const LONGEST_SIDE: u32 = 16_384;
const LONGEST_SCALED_SIDE: usize = 4096;

/// Given `side`, it is scaled to cover a square of that side, and cropped to it.
pub fn decode(bytes: &[u8], side: Option<NonZeroUsize>) -> Result<DynamicImage> {
    ensure!(
        side.is_none_or(|side| side.get() <= LONGEST_SCALED_SIDE),
        "`data.image_size` is over the limit of {LONGEST_SCALED_SIDE}"
    );
    let (mut reader, mut limits) = (ImageReader::new(Cursor::new(bytes)).with_guessed_format()?, Limits::default());
    (limits.max_image_width, limits.max_image_height) = (Some(LONGEST_SIDE), Some(LONGEST_SIDE));
    reader.limits(limits);
    let image = reader.decode()?;
    Ok(side
        .map(|side| image.resize_to_fill(side.get() as u32, side.get() as u32, FilterType::Triangle))
        .unwrap_or(image))
}

pub fn as_cell(image: DynamicImage, has_colour: bool) -> Cell {
    let (height, width) = (image.height() as usize, image.width() as usize);
    if !has_colour {
        return Cell::pixels([1, height, width], image.into_luma8().into_raw());
    }
    Cell::pixels([3, height, width], channels_first(image.into_rgb8().as_raw(), 3))
}

pub fn channels_first<T: Copy>(pixels: &[T], channels: usize) -> Vec<T> {
    let mut planes = Vec::with_capacity(pixels.len());
    (0..channels).for_each(|channel| planes.extend(pixels.iter().skip(channel).step_by(channels)));
    planes
}

/// All become RGB.
pub fn decode_files(entries: &[Entry], side: Option<NonZeroUsize>) -> Result<Vec<Cell>> {
    let open = |Entry { file, .. }: &Entry| {
        let image = file.bytes().and_then(|bytes| decode(&bytes, side));
        image.with_context(|| format!("{} cannot be read; replace or remove it", file.name.display()))
    };
    let first = open(&entries[0]).map(|image| (image.width(), image.height()))?;
    let cell = |entry: &Entry| {
        let (image, [name, first_name]) = (open(entry)?, [entry, &entries[0]].map(|entry| entry.file.name.display()));
        let (width, height) = (image.width(), image.height());
        ensure!(
            (width, height) == first,
            "{name} is {width}x{height}, but {first_name} is {}x{}; set `data.image_size`",
            first.0,
            first.1
        );
        Ok(as_cell(image, true))
    };
    Vec::from_par_iter(entries.par_iter().map(cell)).into_iter().collect()
}
