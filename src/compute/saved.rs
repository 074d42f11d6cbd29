//! Tensors as a safetensors file. A flat buffer's parameters go by name there, so their order may change between releases.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use tch::{Device, Kind, Tensor};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::host::{host_bytes, host_bytes_mut};
use super::layout::Layout;
use super::mapped::map_file;

const TYPES: [(Dtype, Kind); 4] =
    [(Dtype::F64, Kind::Double), (Dtype::F32, Kind::Float), (Dtype::F16, Kind::Half), (Dtype::BF16, Kind::BFloat16)];

/// A file that exists is overwritten in place, which the crate's own writer cannot do.
pub fn write_tensors(tensors: Vec<(String, Tensor)>, path: &Path) -> Result<()> {
    let (mut entries, mut end) = (Vec::new(), 0);
    for (name, tensor) in &tensors {
        let mut types = TYPES.into_iter().chain([(Dtype::I64, Kind::Int64)]);
        let (dtype, _) = types.find(|(_, kind)| *kind == tensor.kind()).expect("tensors are floats or counts");
        let start = end;
        end += tensor.numel() * tensor.kind().elt_size_in_bytes();
        entries.push((name.clone(), TensorInfo { dtype, shape: shape_of(tensor), data_offsets: (start, end) }));
    }
    let mut header =
        serde_json::to_vec(&Metadata::new(Some(HashMap::from([("format".into(), "pt".into())])), entries)?)?;
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    let mut file = BufWriter::new(File::options().write(true).create(true).truncate(false).open(path)?);
    file.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())?;
    for (_, tensor) in tensors {
        file.write_all(host_bytes(&tensor.to(Device::Cpu).contiguous()))?;
    }
    let length = file.stream_position()?;
    Ok(file.into_inner()?.set_len(length)?)
}

/// `None` for what is no float of 16 bits or more.
pub fn kind_of(dtype: Dtype) -> Option<Kind> {
    TYPES.into_iter().find_map(|(known, kind)| (known == dtype).then_some(kind))
}

pub fn read_tensor(path: &Path, name: &str) -> Result<Tensor> {
    let map = map_file(path)?;
    let view = SafeTensors::deserialize(&map)?.tensor(name)?;
    let shape = Vec::from_iter(view.shape().iter().map(|&size| size as i64));
    Ok(Tensor::from_data_size(view.data(), &shape, kind_of(view.dtype()).context("its type is not a float")?))
}

impl Layout {
    /// Each trainable parameter's name, with its view of the flat buffer.
    pub fn named(&self, flat: &Tensor) -> Vec<(String, Tensor)> {
        let views = self.views(&flat.unsqueeze(0), None).into_iter().zip(self.iter());
        views.filter_map(|(view, (_, spec))| Some((spec.name.clone(), view?.get(0)))).collect()
    }

    pub fn write(&self, flat: &Tensor, path: &Path) -> Result<()> {
        write_tensors(self.named(&flat.to(Device::Cpu)), path)
    }

    /// Gives a flat buffer on the CPU.
    pub fn read(&self, path: &Path) -> Result<Tensor> {
        let map = map_file(path)?;
        let file = SafeTensors::deserialize(&map)?;
        let flat = Tensor::empty([self.trainable_values()], (Kind::Float, Device::Cpu));
        for (name, mut part) in self.named(&flat) {
            let view = file.tensor(&name).with_context(|| format!("it has no `{name}`"))?;
            ensure!(
                view.dtype() == Dtype::F32 && view.shape() == shape_of(&part),
                "its `{name}` has another shape or type"
            );
            host_bytes_mut(&mut part).copy_from_slice(view.data());
        }
        Ok(flat)
    }

    /// Of a flat buffer on the CPU: the sum of each parameter's XXH3-64, seeded with that of its name. Manifests store this.
    pub fn digest(&self, flat: &Tensor) -> u64 {
        let of_part = |(name, part): &(String, Tensor)| xxh3_64_with_seed(host_bytes(part), xxh3_64(name.as_bytes()));
        self.named(flat).iter().map(of_part).fold(0, u64::wrapping_add)
    }
}

fn shape_of(tensor: &Tensor) -> Vec<usize> {
    tensor.size().into_iter().map(|size| size as usize).collect()
}
