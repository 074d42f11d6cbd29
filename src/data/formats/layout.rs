//! What the files of a folder or an archive are, by their names: which are data, of which split, and of which class.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::Format;
use crate::data::files::File;
use crate::data::{DataSettings, Remarks, Split};

/// Shepherd keeps its clients' files beside `global_training.json`, which repeats them.
const SHEPHERDS_CLIENT: &str = "local_training_";

pub struct Layout {
    pub kind: Kind,
    pub entries: Vec<Entry>,
    pub has_clients: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Tables,
    /// Each file of these two is a row, and its folder is its class.
    Images,
    Documents,
    /// Files in the task's usual format.
    Unnamed,
}

pub struct Entry {
    pub file: File,
    /// `None` if the names give no splits.
    pub split: Option<Split>,
    /// Those above it that say something of it.
    pub folders: Vec<String>,
}

impl Layout {
    /// `path` is the setting that gave the files.
    pub fn of(
        files: Vec<File>,
        path: &Path,
        settings: &DataSettings,
        usual: Option<Format>,
        remarks: &mut Remarks,
    ) -> Result<Self> {
        let entry = |file: File| {
            let folders =
                file.name.parent().into_iter().flatten().map(|name| name.to_string_lossy().into_owned()).collect();
            Entry { file, split: None, folders }
        };
        let mut layout =
            Self { kind: Kind::Tables, entries: files.into_iter().map(entry).collect(), has_clients: false };
        let is_note = |name: &str| {
            ["readme", "license", "licence", "dataset_info"].iter().any(|start| name.to_lowercase().starts_with(start))
        };
        layout.prefer(|entry| !is_note(&entry.file.own_name()), "files left out for being no data", remarks);
        layout.entries.retain(|Entry { file, .. }| {
            let is_copy = file.own_name().strip_suffix(".gz").is_some_and(|unpacked| file.beside(unpacked).is_some());
            !(is_copy || Format::of(file, settings) == Some(Format::Idx) && file.own_name().contains("labels"))
        });
        ensure!(!layout.entries.is_empty(), "it has no data files");
        layout.drop_common_folders();
        let is_split = layout.split_by_folder(remarks);
        layout.choose_kind(settings, remarks);
        if matches!(layout.kind, Kind::Tables | Kind::Unnamed) || usual == Some(Format::Conll) {
            layout
                .entries
                .sort_by(|a, b| natord::compare(&a.file.name.to_string_lossy(), &b.file.name.to_string_lossy()));
            if !is_split {
                layout.split_by_file(remarks);
            }
        }
        for held_out in [&settings.test, &settings.validation].into_iter().flatten().filter(|_| path == settings.train)
        {
            let is_trained_on = |entry: &&Entry| entry.split.is_none_or(|split| split == Split::Train);
            let is_held_out = |entry: &&Entry| entry.file.path().is_some_and(|own| held_out.file() == Some(&own));
            if let Some(Entry { file, .. }) = layout.entries.iter().filter(is_trained_on).find(is_held_out) {
                bail!(
                    "it holds {}, which would then be trained on and scored; move that file out",
                    file.name.display()
                );
            }
        }
        Ok(layout)
    }

    /// An archive usually has all within one folder.
    fn drop_common_folders(&mut self) {
        let entries = &mut self.entries;
        while entries.iter().any(|entry| entry.folders.len() > 1)
            && entries.iter().all(|entry| entry.folders.first() == entries[0].folders.first())
        {
            entries.iter_mut().for_each(|entry| drop(entry.folders.remove(0)));
        }
    }

    /// A folder named `train` alone may be a class of vehicles.
    fn split_by_folder(&mut self, remarks: &mut Remarks) -> bool {
        let named = |entry: &Entry| Split::named_in(entry.folders.first()?);
        let splits = BTreeSet::from_iter(self.entries.iter().filter_map(named));
        let is_split = splits.len() > 1 && splits.contains(&Split::Train);
        if is_split {
            self.prefer(|entry| named(entry).is_some(), "files left out for being in no split's folder", remarks);
            for entry in &mut self.entries {
                entry.split = named(entry);
                entry.folders.remove(0);
            }
        }
        is_split
    }

    fn split_by_file(&mut self, remarks: &mut Remarks) {
        let named = |entry: &Entry| Split::named_in(&entry.file.own_name());
        let is_shepherds = |entry: &Entry| entry.file.own_name().starts_with(SHEPHERDS_CLIENT);
        self.has_clients = self.entries.iter().any(is_shepherds);
        if self.has_clients {
            self.prefer(
                |entry| is_shepherds(entry) || named(entry) == Some(Split::Test),
                "files left out for being no client's",
                remarks,
            );
        }
        let splits = BTreeSet::from_iter(self.entries.iter().map(named));
        if splits.len() > 1 && splits.iter().flatten().any(|&split| split != Split::Train) {
            if splits.contains(&Some(Split::Train)) {
                self.prefer(|entry| named(entry).is_some(), "files left out for being of no split", remarks);
            }
            self.entries.iter_mut().for_each(|entry| entry.split = named(entry).or(Some(Split::Train)));
        }
    }

    /// That of most files.
    fn choose_kind(&mut self, settings: &DataSettings, remarks: &mut Remarks) {
        let kind_of = |Entry { file, folders, .. }: &Entry| match Format::of(file, settings) {
            Some(Format::Images) if folders.is_empty() || image::ImageFormat::from_path(&file.name).is_err() => {
                Kind::Unnamed
            }
            Some(Format::Images) => Kind::Images,
            Some(Format::Text) | None if folders.is_empty() => Kind::Unnamed,
            Some(Format::Text) | None => Kind::Documents,
            Some(_) => Kind::Tables,
        };
        let count = |kind: &Kind| self.entries.iter().filter(|entry| kind_of(entry) == *kind).count();
        let has_others = [Kind::Tables, Kind::Images, Kind::Documents]
            .iter()
            .filter(|kind| count(kind) > 0)
            .min_by_key(|kind| Reverse(count(kind)));
        let kind = *has_others.unwrap_or(&Kind::Unnamed);
        // Tagged words go under all sorts of names, even within one data set.
        let is_conll = self.entries.iter().any(|entry| Format::of(&entry.file, settings) == Some(Format::Conll));
        let is_more_conll = |entry: &Entry| {
            is_conll && kind_of(entry) == Kind::Unnamed && Split::named_in(&entry.file.own_name()).is_some()
        };
        self.prefer(
            |entry| kind_of(entry) == kind || is_more_conll(entry),
            "files left out for being of another kind than the rest",
            remarks,
        );
        self.kind = kind;
    }

    /// Keeps the files that are wanted, if there are any.
    fn prefer(&mut self, is_wanted: impl Fn(&Entry) -> bool, others: &str, remarks: &mut Remarks) {
        if self.entries.iter().any(&is_wanted) {
            let gone = Vec::from_iter(self.entries.extract_if(.., |entry| !is_wanted(entry)));
            gone.iter().for_each(|_| remarks.add(format!("{others} (such as {})", gone[0].file.name.display()), None));
        }
    }
}
