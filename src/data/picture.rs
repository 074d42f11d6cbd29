//! An image that has not been decoded yet, and how it is brought to a model's size.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Cursor, Seek};
use std::path::Path;

use anyhow::{Context, Result};
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageReader, Limits, RgbImage};
use serde::{Deserialize, Serialize};

const LONGEST_SIDE: u32 = 16_384;
pub const UNREADABLE: &str = "cannot be read; replace or remove it";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Picture {
    /// The path of a PNG or JPEG file.
    File(OsString),
    /// Such a file's bytes.
    Encoded(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Channels, height and width, and the bytes in that order.
    Pixels([usize; 3], #[serde(with = "serde_bytes")] Vec<u8>),
}

/// How an image of any size becomes one of a model's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Framing {
    /// It is scaled until this share of its shorter side fills the frame, and its middle is cut out. Without a share,
    /// it is stretched.
    pub share: Option<f64>,
    pub is_cubic: bool,
    /// Whether an odd margin is halved as torchvision does it, and not rounded down.
    pub rounds_to_even: bool,
}

impl Framing {
    pub const COVER: Self = Self { share: Some(1.0), is_cubic: false, rounds_to_even: false };

    fn apply(self, image: &RgbImage, frame: [u32; 2]) -> Result<RgbImage> {
        let (size, frame_side) = ([image.width(), image.height()].map(f64::from), frame[0].max(frame[1]));
        let span = |axis: usize| {
            let Some(share) = self.share else { return [0.0, size[axis]] };
            let scaled = ((f64::from(frame_side) / share).floor() * size[axis] / size[0].min(size[1])).floor();
            let margin = (scaled - f64::from(frame[axis])) / 2.0;
            let margin = if self.rounds_to_even { margin.round_ties_even() } else { margin.floor() };
            [margin, f64::from(frame[axis])].map(|length| length * size[axis] / scaled)
        };
        resized(image, [span(0), span(1)], frame, self.is_cubic)
    }
}

impl Picture {
    /// Channels, height and width, from the file's header alone.
    pub fn shape(&self) -> Result<[usize; 3]> {
        if let Self::Pixels(shape, _) = self {
            return Ok(*shape);
        }
        let mut decoder = self.decoder()?;
        let ((width, height), channels) = (decoder.dimensions(), if decoder.color_type().has_color() { 3 } else { 1 });
        let lies_on_its_side = matches!(
            decoder.orientation()?,
            Orientation::Rotate90 | Orientation::Rotate270 | Orientation::Rotate90FlipH | Orientation::Rotate270FlipH
        );
        Ok(if lies_on_its_side { [channels, width, height] } else { [channels, height, width] }
            .map(|size| size as usize))
    }

    /// Upright, as viewers and labelling tools show it.
    pub fn decode(&self) -> Result<RgbImage> {
        if let Self::Pixels([channels, height, width], bytes) = self {
            let pixel =
                |x, y| [0, 1, 2].map(|own| bytes[((own % channels) * height + y as usize) * width + x as usize]);
            return Ok(RgbImage::from_fn(*width as u32, *height as u32, |x, y| pixel(x, y).into()));
        }
        let mut decoder = self.decoder()?;
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);
        Ok(image.into_rgb8())
    }

    /// Its bytes in the order of `shape`. Without a framing, it must have that size already.
    pub fn framed(&self, [channels, height, width]: [usize; 3], framing: Option<Framing>) -> Result<Vec<u8>> {
        let (image, frame) = (self.decode()?, [width as u32, height as u32]);
        let image = framing.map(|framing| framing.apply(&image, frame)).transpose()?.unwrap_or(image);
        anyhow::ensure!(image.dimensions() == frame.into(), "its size has changed");
        Ok(if channels == 1 { DynamicImage::from(image).into_luma8().into_raw() } else { channels_first(&image, 3) })
    }

    pub fn path(&self) -> Option<&Path> {
        if let Self::File(path) = self { Some(path.as_ref()) } else { None }
    }

    /// Its path, or its content.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::File(path) => path.as_encoded_bytes(),
            Self::Encoded(bytes) | Self::Pixels(_, bytes) => bytes,
        }
    }

    /// What to say if it cannot be decoded.
    pub fn complaint(&self) -> String {
        format!("{} {UNREADABLE}", self.path().map_or("an image of the data".into(), Path::to_string_lossy))
    }

    fn decoder(&self) -> Result<impl ImageDecoder> {
        trait Source: BufRead + Seek {}
        impl<T: BufRead + Seek> Source for T {}

        let source: Box<dyn Source> = match self.path() {
            Some(path) => Box::new(BufReader::new(std::fs::File::open(path)?)),
            None => Box::new(Cursor::new(self.bytes())),
        };
        let (mut reader, mut limits) = (ImageReader::new(source).with_guessed_format()?, Limits::default());
        (limits.max_image_width, limits.max_image_height) = (Some(LONGEST_SIDE), Some(LONGEST_SIDE));
        reader.limits(limits.clone());
        let decoder = reader.into_decoder()?;
        Ok(limits.reserve(decoder.total_bytes()).map(|()| decoder)?)
    }
}

/// A part of an image, given by its start and length across and down, at another size. The filters are Pillow's.
pub(super) fn resized(image: &RgbImage, part: [[f64; 2]; 2], size: [u32; 2], is_cubic: bool) -> Result<RgbImage> {
    let ([[left, width], [top, height]], mut scaled) = (part, RgbImage::new(size[0], size[1]));
    let options = ResizeOptions::new()
        .resize_alg(ResizeAlg::Convolution(if is_cubic { FilterType::CatmullRom } else { FilterType::Bilinear }))
        .crop(left, top, width.min(f64::from(image.width()) - left), height.min(f64::from(image.height()) - top));
    let source = TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), image)?;
    let mut target = TypedImage::<U8x3>::from_buffer(size[0], size[1], &mut scaled)?;
    Resizer::new().resize_typed(&source, &mut target, &options).context("it cannot be scaled")?;
    Ok(scaled)
}

pub(super) fn channels_first<T: Copy>(pixels: &[T], channels: usize) -> Vec<T> {
    let mut planes = Vec::with_capacity(pixels.len());
    (0..channels).for_each(|channel| planes.extend(pixels.chunks_exact(channels).map(|pixel| pixel[channel])));
    planes
}
