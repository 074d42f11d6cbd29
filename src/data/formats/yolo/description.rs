//! The YAML file of a YOLO data set.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::data::{Name, Split};
use crate::settings::{self, read_text};

const MOST_CLASSES: usize = 100_000;

/// Other keys, such as a script that downloads the data, are passed over.
#[derive(Deserialize)]
pub struct Description {
    #[serde(skip)]
    pub file: PathBuf,
    path: Option<String>,
    train: Option<Places>,
    #[serde(alias = "valid", alias = "validation")]
    val: Option<Places>,
    test: Option<Places>,
    nc: Option<usize>,
    names: Option<Names>,
    pub kpt_shape: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a folder, a text file, or a list of them")]
enum Places {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of names, or a name for each number")]
enum Names {
    Listed(Vec<Name>),
    Numbered(BTreeMap<String, Name>),
}

impl Description {
    /// The YAML file that `path` is, or that its folder has. Others, such as experiments, may lie beside that one.
    pub fn at(path: &Path) -> Result<Option<Self>> {
        let is_yaml = |path: &Path| has_extension(path, &["yaml", "yml"]);
        let read = |file: &Path| {
            let own: Self = settings::parse(settings::parse_yaml(&read_text(file)?)?)?;
            anyhow::Ok(Self { file: file.to_owned(), ..own })
        };
        if is_yaml(path) {
            return read(path).map(Some);
        }
        // It is known without being parsed, so that a broken one is not passed over.
        let has_classes = |text: String| {
            text.lines().any(|line| ["names", "nc"].contains(&line.split(':').next().unwrap_or(line).trim()))
        };
        let describes = |file: &PathBuf| {
            is_yaml(file) && (file.with_extension("").ends_with("data") || read_text(file).is_ok_and(has_classes))
        };
        let found =
            Vec::from_iter(path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).filter(describes));
        ensure!(found.len() < 2, "it has {} YAML files of data sets; name one of them", found.len());
        found
            .first()
            .map(|file| read(file).with_context(|| file.file_name().unwrap_or_default().display().to_string()))
            .transpose()
    }

    /// Each split's folders and lists.
    pub fn places(&self) -> impl Iterator<Item = (Split, PathBuf)> {
        let splits = [(Split::Train, &self.train), (Split::Validation, &self.val), (Split::Test, &self.test)];
        splits.into_iter().flat_map(move |(split, places)| {
            let places = match places {
                Some(Places::One(place)) => std::slice::from_ref(place),
                Some(Places::Many(places)) => places,
                None => &[],
            };
            places.iter().filter(|place| !place.is_empty()).map(move |place| (split, self.locate(place)))
        })
    }

    /// `path` is often of the machine that wrote the file, and Roboflow's places start one folder too high.
    fn locate(&self, place: &str) -> PathBuf {
        let [within, place] =
            [self.path.as_deref().unwrap_or_default(), place].map(|own| PathBuf::from(own.replace('\\', "/")));
        let tried = [within.join(&place), place.clone(), place.strip_prefix("..").unwrap_or(&place).to_owned()];
        let tried = tried.map(|place| self.file.with_file_name("").join(place));
        tried.iter().find(|place| place.exists()).unwrap_or(&tried[0]).components().collect()
    }

    /// Whether these images may be among its own.
    pub fn covers(&self, images: &Path) -> bool {
        let is_related = |(images, place): (PathBuf, PathBuf)| {
            place.is_file() || images.starts_with(&place) || place.starts_with(images)
        };
        self.places().filter_map(|(_, place)| images.canonicalize().ok().zip(place.canonicalize().ok())).any(is_related)
    }

    pub fn classes(&self) -> Result<Vec<String>> {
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
        distinct(names.into_iter().map(|Name(name)| &**name))
    }
}

pub fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Result<Vec<String>> {
    let mut seen = HashSet::new();
    names
        .map(str::trim)
        .map(|name| {
            seen.insert(name)
                .then(|| name.to_owned())
                .with_context(|| format!("two classes are named `{name}`; rename one"))
        })
        .collect()
}

pub fn has_extension(path: &Path, known: &[&str]) -> bool {
    path.extension().is_some_and(|end| known.iter().any(|own| end.eq_ignore_ascii_case(own)))
}
