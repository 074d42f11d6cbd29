//! The safetensors files of a pretrained model.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use tch::{Kind, Tensor};

use super::pretrained::read_json;
use crate::compute::map_file;

pub const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// The tensors of a model's folder, mapped but not yet read.
#[derive(Default)]
pub struct Stored {
    files: Vec<Mmap>,
    entries: HashMap<String, Entry>,
}

struct Entry {
    file: usize,
    bytes: Range<usize>,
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
        "{} has no {SINGLE}; load the model in transformers and call `save_pretrained` to write one",
        folder.display()
    );
    Ok(read_json::<Index>(&folder.join(INDEX))?.weight_map.into_values().collect())
}

impl Stored {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut stored = Self::default();
        for path in file_names(folder)?.iter().map(|name| folder.join(name)) {
            let map = map_file(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let (header_length, header) = SafeTensors::read_metadata(&map)
                .with_context(|| format!("{} is damaged; fetch it again", path.display()))?;
            let start = size_of::<u64>() + header_length;
            for (name, info) in header.tensors() {
                let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
                let shape = info.shape.iter().map(|&size| size as i64).collect();
                stored.entries.insert(name, Entry { file: stored.files.len(), bytes, dtype: info.dtype, shape });
            }
            stored.files.push(map);
        }
        Ok(stored)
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

    /// In the stored precision.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let entry = &self.entries[name];
        let kind = match entry.dtype {
            Dtype::F64 => Kind::Double,
            Dtype::F32 => Kind::Float,
            Dtype::F16 => Kind::Half,
            Dtype::BF16 => Kind::BFloat16,
            other => bail!("the model stores `{name}` as {other}; use a checkpoint that is not quantised"),
        };
        Ok(Tensor::from_data_size(&self.files[entry.file][entry.bytes.clone()], &entry.shape, kind))
    }
}
