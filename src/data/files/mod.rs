//! Where data's bytes come from: a file, a folder, a pattern, an archive or the hub.

mod archive;
mod budget;
pub mod hub;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

pub use self::budget::Budget;

#[derive(Clone)]
pub struct File {
    /// Within its root.
    pub name: PathBuf,
    root: Arc<Root>,
}

enum Root {
    Folder(PathBuf),
    Archive(BTreeMap<PathBuf, Vec<u8>>),
}

/// What a path in the settings stands for.
pub enum Found {
    One(File),
    /// In the order of their paths, and without hidden ones.
    Many(Vec<File>),
}

/// The path on this machine's disks, after fetching what the hub has.
pub fn localise(path: &Path) -> Result<PathBuf> {
    path.to_str().and_then(|text| text.strip_prefix(hub::SCHEME)).map_or(Ok(path.to_owned()), hub::fetch_data)
}

pub fn is_archive(path: &Path) -> bool {
    let name = path.to_string_lossy().to_lowercase();
    path.is_file() && [".tar", ".tar.gz", ".tgz"].iter().any(|end| name.ends_with(end))
}

/// The part of a path that is no pattern.
pub fn fixed_part(path: &Path) -> &Path {
    let is_pattern = |part: &Path| !part.exists() && part.to_string_lossy().contains(['*', '?', '[']);
    path.ancestors().find(|part| !is_pattern(part)).unwrap_or(path)
}

pub fn find(path: &Path) -> Result<Found> {
    let (fixed, file) =
        (fixed_part(path), |name: &Path, root: &Arc<Root>| File { name: name.to_owned(), root: root.clone() });
    if fixed == path && !std::fs::metadata(path).context("cannot read it")?.is_dir() {
        ensure!(path.is_file(), "it is a pipe or a device; save the data as a file");
        let one = file(Path::new(path.file_name().unwrap_or_default()), &Root::Folder(path.with_file_name("")).into());
        if !is_archive(path) {
            return Ok(Found::One(one));
        }
        let packed = archive::unpack(path)?;
        let names = Vec::from_iter(packed.keys().filter(|name| !name.iter().any(is_hidden)).cloned());
        let root = Root::Archive(packed).into();
        return Ok(Found::Many(names.iter().map(|name| file(name, &root)).collect()));
    }
    let pattern = Path::new(&glob::Pattern::escape(&fixed.to_string_lossy())).join(path.strip_prefix(fixed)?);
    let matches = if fixed == path {
        vec![path.to_owned()]
    } else {
        glob::glob(&pattern.to_string_lossy())?.collect::<Result<_, _>>()?
    };
    let (root, mut files) = (Root::Folder(fixed.to_owned()).into(), Vec::new());
    for start in matches {
        let is_shown = |entry: &walkdir::DirEntry| entry.path() == fixed || !is_hidden(entry.file_name());
        for entry in WalkDir::new(start).follow_links(true).into_iter().filter_entry(is_shown) {
            let entry = entry?;
            files.extend(entry.file_type().is_file().then_some(file(entry.path().strip_prefix(fixed)?, &root)));
        }
    }
    ensure!(!files.is_empty(), if fixed == path { "the folder is empty" } else { "no file matches it" });
    files.sort_by(|a, b| a.name.cmp(&b.name));
    files.dedup_by(|a, b| a.name == b.name);
    Ok(Found::Many(files))
}

/// With the folder that macOS adds to archives.
fn is_hidden(name: &std::ffi::OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX"
}

impl File {
    /// Unpacked, if its name ends in `.gz`.
    pub fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        let bytes: Cow<[u8]> = match &*self.root {
            Root::Folder(folder) => std::fs::read(folder.join(&self.name)).context("cannot read it")?.into(),
            Root::Archive(packed) => packed.get(&self.name).context("the archive lacks it")?.into(),
        };
        Ok(if self.own_name().to_lowercase().ends_with(".gz") { archive::gunzip(&bytes)?.into() } else { bytes })
    }

    /// `None` within an archive.
    pub fn path(&self) -> Option<PathBuf> {
        if let Root::Folder(folder) = &*self.root { Some(folder.join(&self.name)) } else { None }
    }

    pub fn own_name(&self) -> Cow<'_, str> {
        self.name.file_name().unwrap_or_default().to_string_lossy()
    }

    /// In lower case, and before any `.gz`. MNIST's files end in `-ubyte`.
    pub fn extension(&self) -> String {
        let name = self.own_name().to_lowercase();
        name.trim_end_matches(".gz")
            .rsplit_once(['.', '-'])
            .map(|(_, extension)| extension.to_owned())
            .unwrap_or_default()
    }

    /// The file of this name in the same folder, if there is one.
    pub fn beside(&self, name: &str) -> Option<Self> {
        let other = Self { name: self.name.with_file_name(name), root: self.root.clone() };
        let exists = match &*self.root {
            Root::Folder(folder) => folder.join(&other.name).is_file(),
            Root::Archive(packed) => packed.contains_key(&other.name),
        };
        exists.then_some(other)
    }

    #[cfg(test)]
    pub fn holding(name: &str, bytes: Vec<u8>) -> Self {
        Self { name: name.into(), root: Root::Archive([(name.into(), bytes)].into()).into() }
    }
}
