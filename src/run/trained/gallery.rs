//! The folder of pictures that goes with a file of predictions.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use image::RgbImage;
use image::codecs::jpeg::JpegEncoder;

use crate::task::Example;

/// How each picture's name ends. Only such files are replaced or removed.
const ENDING: &str = ".drawn.jpg";
const QUALITY: u8 = 90;

pub struct Gallery {
    folder: PathBuf,
    /// Whether it has a picture yet.
    is_begun: Result<bool>,
}

impl Gallery {
    pub fn beside(predictions: &Path) -> Self {
        let name = format!("{}-pictures", predictions.file_stem().unwrap_or_default().display());
        Self { folder: predictions.with_file_name(name), is_begun: Ok(false) }
    }

    /// After a fault, which [`Self::finish`] gives, it takes no more.
    pub fn add(&mut self, example: &Example, row: usize, picture: Result<Option<RgbImage>>) {
        let Ok(is_begun) = self.is_begun else { return };
        let source = example.picture().and_then(|own| own.path()?.file_stem()).unwrap_or_default();
        let write = |picture: RgbImage| {
            fs::create_dir_all(&self.folder)?;
            if !is_begun {
                let earlier = self
                    .folder
                    .read_dir()?
                    .flatten()
                    .filter(|entry| entry.file_name().to_string_lossy().ends_with(ENDING));
                earlier.into_iter().try_for_each(|entry| fs::remove_file(entry.path()))?;
            }
            let mut bytes = Vec::new();
            picture.write_with_encoder(JpegEncoder::new_with_quality(&mut bytes, QUALITY))?;
            anyhow::Ok(fs::write(self.folder.join(format!("{row}-{}{ENDING}", source.display())), bytes)?)
        };
        let written = picture.and_then(|own| {
            own.map(write).transpose().with_context(|| format!("cannot write {}", self.folder.display()))
        });
        self.is_begun = written.map(|own| is_begun || own.is_some());
    }

    pub fn finish(self) -> Result<Option<PathBuf>> {
        Ok(self.is_begun?.then_some(self.folder))
    }
}
