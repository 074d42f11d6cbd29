//! A folder of files that are read as one table. Each row remembers its file, which may be its client.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Format;
use crate::data::{DataSettings, Remarks, Table};

/// Shepherd keeps its clients' files beside `global_training.json`, which repeats them, and its test file.
const SHEPHERDS_CLIENT: &str = "local_training_";

pub fn read(
    files: &[PathBuf],
    remarks: &mut Remarks,
    read: impl Fn(&Path, &mut Remarks) -> Result<Table>,
) -> Result<Table> {
    let mut whole = Table::default();
    for path in files {
        // Every row points to the name, and the data is read once in a process.
        let name: &'static str = name_of(path).leak();
        remarks.file = Some(name);
        let mut table = read(path, remarks).context(name)?;
        table.rows.iter_mut().for_each(|row| row.line.file = Some(name));
        whole.append(table).context(name)?;
    }
    remarks.file = None;
    Ok(whole)
}

/// The folder's data files, in the order of their names, in which 2 comes before 10.
pub fn list(folder: &Path, settings: &DataSettings, remarks: &mut Remarks) -> Result<Vec<PathBuf>> {
    let mut files = entries(folder)?;
    files.sort_by(|a, b| natord::compare(&name_of(a), &name_of(b)));
    let mut prefer = |is_wanted: &dyn Fn(&Path) -> bool, others: &str| {
        if files.iter().any(|file| is_wanted(file)) {
            files
                .extract_if(.., |file| !is_wanted(file))
                .for_each(|file| remarks.add(format!("{others} ({})", name_of(&file)), None));
        }
    };
    prefer(&|file| file.is_file(), "folders left out");
    prefer(&|file| !name_of(file).to_lowercase().starts_with("readme"), "files left out for being no data");
    prefer(&|file| name_of(file).starts_with(SHEPHERDS_CLIENT), "files left out for being no client's");
    prefer(
        &|file| settings.format.is_some() || Format::named_by(file).is_some(),
        "files left out for being of no known format",
    );
    ensure!(!files.is_empty(), "the folder is empty");
    for held_out in [&settings.test, &settings.validation].into_iter().flatten().filter(|_| folder == settings.train) {
        if let Some(path) = held_out.file().filter(|path| files.iter().any(|file| file == path)) {
            anyhow::bail!("it holds {}, which would then be trained on and scored; move that file out", name_of(path));
        }
    }
    Ok(files)
}

/// Sorted, and without hidden entries and the folder that macOS adds to archives.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))? {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") && entry.file_name() != "__MACOSX" {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
