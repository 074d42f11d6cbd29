//! A table's images at the model's size: decoded at once or, if they would not fit in memory, as they are needed.

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::cell::{Array, Values};
use super::picture::UNREADABLE;
use super::{Framing, Picture, Row};

const MOST_DECODED_BYTES: usize = 1 << 30;

/// What is known of the model's images. The rest follows from these.
pub(super) struct Frame {
    pub channels: Option<usize>,
    /// Height and width.
    pub size: Option<[usize; 2]>,
    pub framing: Option<Framing>,
    pub is_lazy: Option<bool>,
}

impl Frame {
    /// There is a picture for each row.
    pub fn arrays(&self, pictures: Vec<Picture>, rows: &[Row]) -> Result<Vec<Array>> {
        let name = |row: &Row| {
            row.line.file.filter(|_| !row.line.is_row).map_or(format!("the image at {}", row.line), String::from)
        };
        let complaint = |row: &Row| format!("{} {UNREADABLE}", name(row));
        let shapes =
            pictures.par_iter().zip(rows).map(|(picture, row)| picture.shape().with_context(|| complaint(row)));
        let shapes: Vec<[usize; 3]> = Vec::from_par_iter(shapes).into_iter().collect::<Result<_>>()?;
        let [height, width] = self.size.unwrap_or([shapes[0][1], shapes[0][2]]);
        for ([_, own_height, own_width], row) in shapes.iter().zip(rows).filter(|_| self.framing.is_none()) {
            let others = || if self.size.is_some() { "the training images are".into() } else { name(&rows[0]) + " is" };
            ensure!(
                [*own_height, *own_width] == [height, width],
                "{} is {own_width}x{own_height}, but {} {width}x{height}; set `data.image_size`",
                name(row),
                others()
            );
        }
        let is_grey = rows[0].line.is_row && shapes.iter().all(|shape| shape[0] == 1);
        let shape = [self.channels.unwrap_or(if is_grey { 1 } else { 3 }), height, width];
        let is_lazy = self.is_lazy.unwrap_or(rows.len() * shape.iter().product::<usize>() > MOST_DECODED_BYTES);
        let array = |(picture, row): (Picture, &Row)| {
            let values = match is_lazy {
                true => Values::Picture(picture.into()),
                false => Values::Bytes(picture.framed(shape, self.framing).with_context(|| complaint(row))?),
            };
            Ok(Array { shape, values })
        };
        Vec::from_par_iter(pictures.into_par_iter().zip(rows).map(array)).into_iter().collect()
    }
}
