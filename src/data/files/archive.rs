//! gzip and tar, unpacked in memory.

use std::collections::BTreeMap;
use std::io::{BufReader, Read};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::bufread::MultiGzDecoder;

use super::Budget;

const DAMAGED: &str = "it is not a whole tar archive; fetch it again";

/// Its size is counted first, so that a file past the limit takes no memory.
pub fn gunzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut budget = Budget::new(bytes.len());
    let counted = std::io::copy(&mut MultiGzDecoder::new(bytes).take(budget.left() as u64 + 1), &mut std::io::sink());
    let length = counted.context("it is not a whole gzip file; fetch it again")? as usize;
    budget.spend(length)?;
    let mut unpacked = vec![0; length];
    MultiGzDecoder::new(bytes).read_exact(&mut unpacked)?;
    Ok(unpacked)
}

pub fn unpack(path: &Path) -> Result<BTreeMap<PathBuf, Vec<u8>>> {
    let file = std::fs::File::open(path).context("cannot read it")?;
    let (mut budget, file) = (Budget::new(file.metadata()?.len() as usize), BufReader::new(file));
    let is_plain = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("tar"));
    let mut archive =
        tar::Archive::<Box<dyn Read>>::new(if is_plain { Box::new(file) } else { Box::new(MultiGzDecoder::new(file)) });
    let mut packed = BTreeMap::<PathBuf, Vec<u8>>::new();
    let tidy = |name: &Path| PathBuf::from_iter(name.components().filter(|part| matches!(part, Component::Normal(_))));
    for entry in archive.entries()? {
        let mut entry = entry.context(DAMAGED)?;
        let (name, kind, mut bytes) = (tidy(&entry.path()?), entry.header().entry_type(), Vec::new());
        ensure!(!kind.is_symlink(), "{} is a symbolic link; unpack the archive, and name its folder", name.display());
        budget.spend((entry.size() as usize).saturating_add(size_of::<tar::Header>()))?;
        if let Some(target) = entry.link_name()? {
            bytes.clone_from(packed.get(&tidy(&target)).context(DAMAGED)?);
            budget.spend(bytes.len())?;
        } else if kind.is_file() || kind.is_gnu_sparse() {
            ensure!(entry.read_to_end(&mut bytes).context(DAMAGED)? as u64 == entry.size(), DAMAGED);
        } else {
            continue;
        }
        packed.insert(name, bytes);
    }
    // gzip's checksum comes after the archive's end.
    std::io::copy(&mut archive.into_inner().take(budget.left() as u64), &mut std::io::sink()).context(DAMAGED)?;
    Ok(packed)
}
