//! Which images a YOLO data set has, in which splits, and where their labels are.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::description::{Description, distinct, has_extension};
use crate::data::Split;
use crate::data::files::{self, Found};
use crate::settings::read_text;

/// How far above some images their YAML file, or their list of classes, is looked for.
const LEVELS_ABOVE: usize = 4;
/// Where labelling tools leave a class on each line.
const LISTS_OF_CLASSES: [&str; 3] = ["classes.txt", "labels/classes.txt", "obj.names"];

#[derive(Default)]
pub struct Listing {
    pub images: Vec<Image>,
    /// The classes, if the data names them, and the file that does.
    pub names: Vec<String>,
    pub description: Option<PathBuf>,
    /// Whether keypoints follow each box.
    pub has_keypoints: bool,
    pub root: PathBuf,
    /// What was passed over, once for each file.
    pub remarks: Vec<String>,
}

pub struct Image {
    pub path: PathBuf,
    pub labels: Option<PathBuf>,
    pub split: Split,
}

impl Listing {
    pub fn of(path: &Path) -> Result<Self> {
        ensure!(!files::is_archive(path), "YOLO data is read from a folder; unpack it");
        let path = &std::path::absolute(path)?;
        if let Some(description) = Description::at(path)? {
            let mut listing = Self::described_by(&description)?;
            ensure!(
                description.places().any(|(split, _)| split == Split::Train),
                "it has no `train`, which names the training images"
            );
            for (split, place) in description.places() {
                if split == Split::Test && !place.exists() {
                    listing
                        .remarks
                        .push(format!("places of test images left out for not being there ({})", place.display()));
                } else {
                    listing
                        .add(&place, split)
                        .with_context(|| format!("its {} images, {}", split.name(), place.display()))?;
                }
            }
            return Ok(listing);
        }
        let start = files::fixed_part(path);
        let folders = || start.ancestors().take(LEVELS_ABOVE + 1);
        let above = folders().skip(1).filter_map(|folder| Description::at(folder).ok()?).find(|own| own.covers(start));
        let list = folders()
            .take(3)
            .flat_map(|folder| LISTS_OF_CLASSES.map(|name| folder.join(name)))
            .find(|list| list.is_file());
        let mut listing = match (above, list) {
            (Some(description), _) => Self::described_by(&description)?,
            (None, description) => {
                let text = description.as_deref().map(read_text).transpose()?.unwrap_or_default();
                let root = description.as_deref().unwrap_or(start).with_file_name("");
                Self { names: distinct(text.trim_end().lines())?, description, root, ..Self::default() }
            }
        };
        listing.add(path, Split::Train)?;
        listing.split_by_folder(start);
        Ok(listing)
    }

    fn described_by(description: &Description) -> Result<Self> {
        let (names, has_keypoints) = (description.classes()?, description.kpt_shape.is_some());
        Ok(Self {
            names,
            has_keypoints,
            root: description.file.with_file_name(""),
            description: Some(description.file.clone()),
            ..Self::default()
        })
    }

    /// `place` is a folder or a pattern, one image, or a text file with an image on each line.
    fn add(&mut self, place: &Path, split: Split) -> Result<()> {
        let paths = match files::find(place)? {
            Found::One(_) if has_extension(place, &["txt"]) => {
                // Darknet's lists start in the folder above the data.
                let listed = |line: &str| {
                    let own = PathBuf::from(line.trim().replace('\\', "/"));
                    let tried = [
                        place.with_file_name("").join(&own),
                        place.with_file_name("").join(PathBuf::from_iter(own.iter().skip(1))),
                    ];
                    let found = tried.iter().find(|path| path.is_file()).map(|path| path.components().collect());
                    found.with_context(|| format!("it lists {}, and there is no {}", line.trim(), tried[0].display()))
                };
                read_text(place)?.lines().filter(|line| !line.trim().is_empty()).map(listed).collect::<Result<_>>()?
            }
            Found::One(_) => vec![place.to_owned()],
            Found::Many(files) => Vec::from_iter(files.iter().filter_map(|file| file.path())),
        };
        let (images, mut others): (Vec<PathBuf>, _) =
            paths.into_iter().partition(|path| has_extension(path, &["jpg", "jpeg", "png"]));
        others.retain(|path| !has_extension(path, &["txt", "cache", "names"]));
        self.remarks.extend(
            others.iter().map(|_| format!("files left out for being no PNG or JPEG (such as {})", others[0].display())),
        );
        ensure!(!images.is_empty(), "it has no PNG or JPEG images");
        self.images.extend(images.into_iter().map(|path| Image { labels: labels_of(&path), path, split }));
        Ok(())
    }

    /// If the folders under `start` are named for training and for another split.
    fn split_by_folder(&mut self, start: &Path) {
        let named = |image: &Image| {
            image.path.parent()?.strip_prefix(start).ok()?.iter().find_map(|name| Split::named_in(name.to_str()?))
        };
        let splits = BTreeSet::from_iter(self.images.iter().filter_map(named));
        if splits.len() > 1 && splits.contains(&Split::Train) {
            self.images.iter_mut().for_each(|image| image.split = named(image).unwrap_or(Split::Train));
        }
    }
}

/// Under `labels` in place of the last `images` of its path, or else beside it.
fn labels_of(image: &Path) -> Option<PathBuf> {
    let beside = image.with_extension("txt");
    let images = beside.ancestors().find(|folder| folder.ends_with("images"));
    let parallel =
        images.and_then(|folder| Some(folder.with_file_name("labels").join(beside.strip_prefix(folder).ok()?)));
    parallel.into_iter().chain([beside]).find(|path| path.is_file())
}
