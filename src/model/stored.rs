//! The safetensors files of a pretrained model, and of an adapter on top of it.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use tch::{Device, Kind, Tensor};

use super::adapter::peft;
use super::pretrained::read_json;
use crate::compute::{host_bytes_mut, kind_of, map_file, map_tensor};

pub const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// Values that are read at a time, where a whole tensor is not needed.
pub const RUN: usize = 1 << 18;

/// The tensors of a model's folder, not yet read.
#[derive(Default)]
pub struct Stored {
    /// Each with its bytes, once they are mapped.
    files: Vec<(File, OnceCell<Tensor>)>,
    entries: HashMap<String, Entry>,
    /// The names that an adapter's file has.
    overlaid: BTreeSet<String>,
}

struct Entry {
    file: usize,
    offset: usize,
    dtype: Dtype,
    shape: Vec<i64>,
}

/// The files that hold a folder's weights.
pub fn file_names(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    if folder.join(SINGLE).exists() {
        return Ok([SINGLE.to_owned()].into());
    }
    ensure!(
        folder.join(INDEX).exists(),
        "{} has no {SINGLE}, and pickled weights such as pytorch_model.bin are not read; in Python, load the model and its tokenizer \
         with transformers' `from_pretrained`, call `save_pretrained(FOLDER)` on both, and set `model.name` to that folder",
        folder.display()
    );
    Ok(read_json::<Index>(&folder.join(INDEX))?.weight_map.into_values().collect())
}

impl Stored {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut stored = Self::default();
        for name in file_names(folder)? {
            let entries = stored.add_file(&folder.join(name))?;
            stored.entries.extend(entries);
        }
        Ok(stored)
    }

    /// Adds an adapter's tensors, which hide any of the same name.
    pub fn overlay(&mut self, folder: &Path) -> Result<()> {
        let path = folder.join(peft::WEIGHTS);
        ensure!(
            path.exists(),
            "{} has no {}; load the adapter in peft and call `save_pretrained` to write one",
            folder.display(),
            peft::WEIGHTS
        );
        for (name, entry) in self.add_file(&path)? {
            self.overlaid.insert(peft::own_name(&name).to_owned());
            self.entries.insert(peft::own_name(&name).to_owned(), entry);
        }
        Ok(())
    }

    /// Whether there are no files at all.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn overlaid(&self) -> impl Iterator<Item = &str> {
        self.overlaid.iter().map(String::as_str)
    }

    pub fn is_overlaid(&self, name: &str) -> bool {
        self.overlaid.contains(name)
    }

    /// The stored name and shape of what a task's model calls `name`. A bare encoder's names lack the first part, and
    /// the first BERT checkpoints call a norm's weight and bias `gamma` and `beta`.
    pub fn find(&self, name: &str) -> Option<(&str, &[i64])> {
        let older = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta");
        let spellings =
            [name, &older].into_iter().flat_map(|name| [Some(name), name.split_once('.').map(|parts| parts.1)]);
        let (name, entry) = spellings.flatten().find_map(|name| self.entries.get_key_value(name))?;
        Some((name, &entry.shape))
    }

    pub fn kind(&self, name: &str) -> Result<Kind> {
        let dtype = self.entries[name].dtype;
        kind_of(dtype).with_context(|| format!("the model stores `{name}` as {dtype}; use a checkpoint that is not quantised, and set `model.quantisation`"))
    }

    /// A copy of a run of its values. Reading them through the mapping would leave the file's pages in this process.
    pub fn read(&self, name: &str, values: Range<usize>) -> Result<Tensor> {
        let (entry, kind) = (&self.entries[name], self.kind(name)?);
        let (mut run, offset) = (
            Tensor::empty([values.len() as i64], (kind, Device::Cpu)),
            entry.offset + values.start * kind.elt_size_in_bytes(),
        );
        self.files[entry.file]
            .0
            .read_exact_at(host_bytes_mut(&mut run), offset as u64)
            .with_context(|| format!("cannot read the model's `{name}`"))?;
        Ok(run)
    }

    pub fn whole(&self, name: &str) -> Result<Tensor> {
        let shape = &self.entries[name].shape[..];
        Ok(self.read(name, 0..shape.iter().product::<i64>() as usize)?.view(shape))
    }

    /// Whether it can be used as this type where it lies.
    pub fn is_ready_as(&self, name: &str, kind: Kind) -> bool {
        let entry = &self.entries[name];
        kind_of(entry.dtype) == Some(kind) && entry.offset.is_multiple_of(kind.elt_size_in_bytes())
    }

    /// Its file's bytes, from its own on.
    pub fn mapped(&self, name: &str) -> Result<Tensor> {
        let entry = &self.entries[name];
        let (file, bytes) = &self.files[entry.file];
        if bytes.get().is_none() {
            drop(bytes.set(map_tensor(file).context("cannot map the model's weights")?));
        }
        Ok(bytes.get().expect("the file is mapped").slice(0, entry.offset as i64, None, 1))
    }

    fn add_file(&mut self, path: &Path) -> Result<Vec<(String, Entry)>> {
        let open = || File::open(path).and_then(|file| Ok((map_file(path)?, file)));
        let (map, file) = open().with_context(|| format!("cannot read {}", path.display()))?;
        let (header_length, header) = SafeTensors::read_metadata(&map)
            .with_context(|| format!("{} is damaged; fetch it again", path.display()))?;
        let entries = header.tensors().into_iter().map(|(name, info)| {
            let (offset, shape) = (
                size_of::<u64>() + header_length + info.data_offsets.0,
                info.shape.iter().map(|&size| size as i64).collect(),
            );
            (name, Entry { file: self.files.len(), offset, dtype: info.dtype, shape })
        });
        let entries = entries.collect();
        self.files.push((file, OnceCell::new()));
        Ok(entries)
    }
}
