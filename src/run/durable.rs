//! Replacing a file or a folder so that a crash at any moment leaves no half-written one under its name.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

/// Has `write` make a file or a folder of files at a draft's path, syncs it, and renames it to `path`.
/// Between the removal of an old folder and the renaming, there is none.
pub fn replace(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let draft = path.with_added_extension("draft");
    let attempt = || -> Result<()> {
        remove(&draft)?;
        write(&draft)?;
        if draft.is_dir() {
            draft.read_dir()?.try_for_each(|entry| sync(&entry?.path()))?;
            remove(path)?;
        }
        sync(&draft)?;
        fs::rename(&draft, path)?;
        Ok(sync(path.parent().unwrap_or(path))?)
    };
    // A draft that is left on a full disk would keep it full.
    attempt().inspect_err(|_| drop(remove(&draft))).with_context(|| format!("cannot write {}", path.display()))
}

pub fn replace_text(path: &Path, text: &str) -> Result<()> {
    replace(path, |draft| Ok(fs::write(draft, text)?))
}

pub fn remove(path: &Path) -> io::Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

pub fn sync(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        // Some network file systems cannot sync a folder.
        Err(error) if path.is_dir() && matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
            Ok(())
        }
        result => result,
    }
}

/// For a file that can be made again. It is not synced, and several processes may write it at once.
pub fn publish(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let draft = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)?;
        fs::write(&draft, text)?;
        draft.persist(path)?;
        anyhow::Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
