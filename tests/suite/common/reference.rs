//! Models and tensors that `fixtures/make.py` and `fixtures/make_language.py` recorded.

use std::collections::BTreeMap;
use std::path::Path;

use fedmpi::compute::{Layout, kind_of};
use fedmpi::model::ModelSettings;
use safetensors::SafeTensors;
use tch::Tensor;

use super::{fixture, in_repository};

pub type Tensors = BTreeMap<String, Tensor>;

pub fn tensors_in(path: &Path) -> Tensors {
    let bytes = std::fs::read(path).unwrap();
    let read = |(name, view): (String, safetensors::tensor::TensorView)| {
        let shape = Vec::from_iter(view.shape().iter().map(|&size| size as i64));
        Some((name, Tensor::from_data_size(view.data(), &shape, kind_of(view.dtype())?)))
    };
    SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().filter_map(read).collect()
}

/// A small model's, an adapter's as `MODEL.NAME`, or a hub's.
pub fn settings_of(name: &str) -> ModelSettings {
    // Tests run side by side, and threads that spin would starve each other.
    tch::set_num_threads(1);
    let text = |path: &Path| path.display().to_string();
    let (name, base) = match name.split_once('.') {
        _ if name.contains('/') => (name.to_owned(), None),
        Some((base, _)) => (text(&in_repository("tests/fixtures/adapters").join(name)), Some(text(&fixture(base)))),
        None => (text(&fixture(name)), None),
    };
    ModelSettings { name, base, ..ModelSettings::default() }
}

/// The largest difference, relative to the largest expected value where that is above one.
pub fn distance(found: &Tensor, expected: &Tensor) -> f64 {
    (found - expected).abs().max().double_value(&[]) / expected.abs().max().double_value(&[]).max(1.0)
}

/// Each trainable parameter's part of `flat`, with its recorded tensor of this `kind`, if there is one.
pub fn beside(layout: &Layout, flat: &Tensor, recorded: &Tensors, kind: &str) -> Vec<(String, Tensor, Option<Tensor>)> {
    let of_part = |(name, view): (String, Tensor)| {
        // peft has all blocks' prefixes side by side.
        let expected = match name.strip_prefix("prefix.").map(|block| block.parse::<i64>().unwrap()) {
            Some(block) => recorded
                .get(&format!("{kind}.prompt_embeddings"))
                .map(|all| all.narrow(1, block * view.size()[1], view.size()[1])),
            None => recorded.get(&format!("{kind}.{name}")).map(Tensor::shallow_clone),
        };
        (name, view, expected)
    };
    layout.named(flat).into_iter().map(of_part).collect()
}

/// Fails unless exactly the recorded gradients are there, and gives the largest distance.
pub fn gradient_gap(layout: &Layout, flat: &Tensor, recorded: &Tensors) -> f64 {
    let values: usize =
        recorded.iter().filter(|(name, _)| name.starts_with("gradient.")).map(|(_, own)| own.numel()).sum();
    assert_eq!(layout.trainable_values() as usize, values);
    let gaps = beside(layout, flat, recorded, "gradient")
        .into_iter()
        .map(|(name, found, expected)| distance(&found, &expected.expect(&name)));
    gaps.max_by(f64::total_cmp).unwrap()
}
