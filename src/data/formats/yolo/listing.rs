//! Which images a YOLO data set has, in which splits, and where their labels are.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::data::files::{self, Found};
use crate::data::{Name, Split};
use crate::settings::{self, read_text};

/// How far above a folder of images its YAML file is looked for.
const LEVELS_ABOVE: usize = 2;

pub struct Listing {
    pub images: Vec<Image>,
    /// The classes, if the data names them.
    pub names: Vec<String>,
    /// The YAML file.
    pub description: Option<PathBuf>,
    pub root: PathBuf,
    /// Files among the images that are none.
    pub others: Vec<PathBuf>,
}

pub struct Image {
    pub path: PathBuf,
    pub labels: Option<PathBuf>,
    pub split: Split,
}

/// Other keys, such as a script that downloads the data, are passed over.
#[derive(Default, Deserialize)]
struct Description {
    path: Option<PathBuf>,
    train: Option<Places>,
    #[serde(alias = "valid", alias = "validation")]
    val: Option<Places>,
    test: Option<Places>,
    nc: Option<usize>,
    names: Option<Names>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a folder, a text file, or a list of them")]
enum Places {
    One(PathBuf),
    Many(Vec<PathBuf>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of names, or a name for each number")]
enum Names {
    Listed(Vec<Name>),
    Numbered(BTreeMap<String, Name>),
}

impl Listing {
    pub fn of(path: &Path) -> Result<Self> {
        ensure!(!files::is_archive(path), "YOLO data is read from a folder; unpack it");
        let own = if is_yaml(path) { Some(path.to_owned()) } else { description_in(path)? };
        let above = || path.ancestors().skip(1).take(LEVELS_ABOVE).find_map(|folder| description_in(folder).ok()?);
        let file = own.clone().or_else(above);
        let root = file.as_deref().unwrap_or(files::fixed_part(path)).parent().unwrap_or(path).to_owned();
        let description = file.as_deref().map(Description::read).transpose()?.unwrap_or_default();
        let mut listing =
            Self { images: Vec::new(), names: description.classes()?, description: file, root, others: Vec::new() };
        if own.is_none() {
            listing.add(path, Split::Train)?;
            return Ok(listing);
        }
        let Description { path: within, train, val, test, .. } = description;
        ensure!(train.is_some(), "it has no `train`, which names the training images");
        for (key, places, split) in
            [("train", train, Split::Train), ("val", val, Split::Validation), ("test", test, Split::Test)]
        {
            let places = places.map(|places| match places {
                Places::One(place) => vec![place],
                Places::Many(places) => places,
            });
            for place in places.iter().flatten().filter(|place| !place.as_os_str().is_empty()) {
                // `path` is often of the machine that wrote the file, and Roboflow's places start one folder too high.
                let tried = [
                    within.clone().unwrap_or_default().join(place),
                    place.clone(),
                    place.strip_prefix("..").unwrap_or(place).to_owned(),
                ]
                .map(|place| listing.root.join(place));
                let found = tried.iter().find(|place| place.exists()).unwrap_or(&tried[0]);
                listing.add(found, split).with_context(|| format!("`{key}`: {}", found.display()))?;
            }
        }
        Ok(listing)
    }

    /// `place` is a folder or a pattern, one image, or a text file with an image on each line.
    fn add(&mut self, place: &Path, split: Split) -> Result<()> {
        let has_extension = |path: &Path, known: &[&str]| {
            known.iter().any(|own| path.extension().is_some_and(|end| end.eq_ignore_ascii_case(own)))
        };
        let paths = match files::find(place)? {
            Found::One(_) if has_extension(place, &["txt"]) => {
                let listed =
                    |line: &str| place.with_file_name("").join(line.trim().replace('\\', "/")).components().collect();
                read_text(place)?.lines().filter(|line| !line.trim().is_empty()).map(listed).collect()
            }
            Found::One(_) => vec![place.to_owned()],
            Found::Many(files) => Vec::from_iter(files.iter().filter_map(|file| file.path())),
        };
        let (images, others): (Vec<PathBuf>, _) =
            paths.into_iter().partition(|path| has_extension(path, &["jpg", "jpeg", "png"]));
        self.others.extend(others.into_iter().filter(|path| !has_extension(path, &["txt", "cache"])));
        ensure!(!images.is_empty(), "it has no PNG or JPEG images");
        self.images.extend(images.into_iter().map(|path| Image { labels: labels_of(&path), path, split }));
        Ok(())
    }
}

impl Description {
    fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        settings::parse_yaml(&text).and_then(settings::parse).with_context(|| path.display().to_string())
    }

    fn classes(&self) -> Result<Vec<String>> {
        const MOST_CLASSES: usize = 100_000;
        let names: Vec<&Name> = match &self.names {
            None => return Ok((0..self.nc.unwrap_or(0).min(MOST_CLASSES)).map(|class| class.to_string()).collect()),
            Some(Names::Listed(names)) => names.iter().collect(),
            Some(Names::Numbered(names)) => {
                let name = |class: usize| {
                    names
                        .get(&class.to_string())
                        .with_context(|| format!("`names` has no class {class}; number them from 0"))
                };
                (0..names.len()).map(name).collect::<Result<_>>()?
            }
        };
        if let Some(count) = self.nc.filter(|&count| count != names.len()) {
            bail!("`nc` is {count}, but `names` has {}", names.len());
        }
        let (names, mut seen) =
            (Vec::from_iter(names.into_iter().map(|Name(name)| name.trim().to_owned())), HashSet::new());
        match names.iter().find(|name| !seen.insert(*name)) {
            Some(twice) => bail!("`names` has `{twice}` twice; rename one"),
            None => Ok(names),
        }
    }
}

fn is_yaml(path: &Path) -> bool {
    path.extension().is_some_and(|end| end.eq_ignore_ascii_case("yaml") || end.eq_ignore_ascii_case("yml"))
}

/// The folder's one YAML file that describes a data set. Others, such as experiments, may lie beside it.
fn description_in(folder: &Path) -> Result<Option<PathBuf>> {
    let describes = |path: &PathBuf| {
        let tree = || settings::parse_yaml(&read_text(path).ok()?).ok();
        is_yaml(path) && tree().is_some_and(|tree| tree.get("train").is_some())
    };
    let mut found =
        Vec::from_iter(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).filter(describes));
    ensure!(found.len() < 2, "it has {} YAML files of data sets; name one of them", found.len());
    Ok(found.pop())
}

/// Under `labels` in place of the last `images` of its path, or else beside it.
fn labels_of(image: &Path) -> Option<PathBuf> {
    let beside = image.with_extension("txt");
    let images = beside.ancestors().find(|folder| folder.ends_with("images"));
    let parallel =
        images.and_then(|folder| Some(folder.with_file_name("labels").join(beside.strip_prefix(folder).ok()?)));
    parallel.into_iter().chain([beside]).find(|path| path.is_file())
}
