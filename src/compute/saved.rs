//! A flat buffer as a safetensors file. Parameters go by name there, so their order may change between releases.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tch::{Device, Kind, Tensor};

use super::host::{host_values, map_file};
use super::layout::{Layout, Spec};

impl Layout {
    /// Each name starts with `prefix`.
    pub fn write(&self, flat: &Tensor, prefix: &str, path: &Path) -> Result<()> {
        let mut flat = flat.to(Device::Cpu);
        let mut views = Vec::new();
        for (spec, shape, bytes) in self.parts(&mut flat) {
            views.push((format!("{prefix}{}", spec.name), TensorView::new(Dtype::F32, shape, bytes)?));
        }
        // The crate makes its file private, whatever the umask says.
        let permissions = File::create(path)?.metadata()?.permissions();
        safetensors::serialize_to_file(views, Some(HashMap::from([("format".to_owned(), "pt".to_owned())])), path)
            .map_err(|error| anyhow::anyhow!("{error}"))?;
        Ok(fs::set_permissions(path, permissions)?)
    }

    /// Gives a flat buffer on the CPU.
    pub fn read(&self, path: &Path) -> Result<Tensor> {
        let map = map_file(path)?;
        let file = SafeTensors::deserialize(&map)?;
        let mut flat = Tensor::empty([self.trainable_values()], (Kind::Float, Device::Cpu));
        for (Spec { name, .. }, shape, bytes) in self.parts(&mut flat) {
            let view = file.tensor(name).with_context(|| format!("it has no `{name}`"))?;
            ensure!(view.dtype() == Dtype::F32 && view.shape() == shape, "its `{name}` has another shape or type");
            bytes.copy_from_slice(view.data());
        }
        Ok(flat)
    }

    fn parts<'a>(&'a self, flat: &'a mut Tensor) -> impl Iterator<Item = (&'a Spec, Vec<usize>, &'a mut [u8])> {
        let mut rest = host_values(flat);
        self.iter().filter(|(_, spec)| spec.trainable).map(move |(_, spec)| {
            let values = rest.split_off_mut(..spec.values() as usize).expect("the buffer fits the layout");
            (spec, spec.shape.iter().map(|&size| size as usize).collect(), bytemuck::cast_slice_mut(values))
        })
    }
}
