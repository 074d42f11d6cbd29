//! Examples to tensors, for a whole group at once.

use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use super::example::{Content, Example};
use super::loader::{Loader, View};
use crate::compute::{Weights, row_key, upload};
use crate::data::{Augmentation, augment};
use crate::model::{Geometry, ImageFormat, Packing, Pass, Sequence};

/// An example, as drawn for one step.
#[derive(Clone, Copy)]
pub struct Pick<'a> {
    pub example: &'a Example,
    /// In training, it decides the dropout masks and the changes to an image.
    pub key: Option<u64>,
    /// In training, all its client's examples. A mosaic shows some of them with it.
    pub fellows: &'a [&'a Example],
    /// Which of the tallies it counts towards.
    pub owner: usize,
    /// Of a pair: how far its first sequence's log-probability was ahead under the model that the run started from.
    pub first_lead: f32,
}

impl<'a> Pick<'a> {
    pub fn new(example: &'a Example, key: Option<u64>, owner: usize) -> Self {
        Self { example, key, fellows: &[], owner, first_lead: 0.0 }
    }
}

/// What a model's examples are made into.
pub enum Collator {
    Text(Geometry),
    Images {
        shape: [i64; 3],
        scale: Tensor,
        shift: Tensor,
        kind: Kind,
        augmentations: Vec<Augmentation>,
        loader: Loader,
    },
}

/// Each client's rows are padded to those of the client with the most.
pub struct Batch {
    pub input: Tensor,
    packing: Option<Packing>,
    keys: Option<Tensor>,
    /// Of each pick, if its pixels were not at hand.
    pub(super) views: Vec<Arc<View>>,
}

impl Collator {
    pub fn for_images(format: &ImageFormat, augmentations: &[Augmentation], kind: Kind, device: Device) -> Self {
        let [mean, deviation] = [&format.mean, &format.deviation].map(|values| upload(values, &[-1, 1, 1], device));
        Self::Images {
            shape: format.shape.map(|size| size as i64),
            scale: deviation.reciprocal(),
            shift: -mean / deviation,
            kind,
            augmentations: augmentations.to_vec(),
            loader: Loader::new(format, augmentations),
        }
    }

    /// With those that an adapter adds.
    pub fn rows(&self, example: &Example) -> usize {
        match self {
            Self::Text(geometry) => example.sequences().iter().map(|sequence| geometry.rows(sequence)).sum(),
            Self::Images { .. } => 1,
        }
    }

    pub fn batch(&self, clients: &[Vec<Pick>], with_dropout: bool, device: Device) -> Batch {
        let group = clients.len() as i64;
        let keys = with_dropout.then(|| {
            let keys = padded(clients, |pick, keys| {
                keys.extend((0..self.rows(pick.example)).map(|row| row_key(pick.key.unwrap_or_default(), row)))
            });
            upload(&keys, &[group, -1, 1], device)
        });
        match self {
            Self::Text(geometry) => {
                let sequences: Vec<Vec<&Sequence>> = clients
                    .iter()
                    .map(|picks| picks.iter().flat_map(|pick| pick.example.sequences()).collect())
                    .collect();
                let pack = if with_dropout { Packing::new } else { Packing::sharing };
                let packing = pack(&sequences, geometry, device);
                Batch { input: packing.tokens.shallow_clone(), packing: Some(packing), keys, views: Vec::new() }
            }
            Self::Images { shape: shape @ [channels, height, width], scale, shift, kind, augmentations, loader } => {
                let (sizes, mut views) = ([group, -1, *channels, *height, *width], Vec::new());
                let values = match clients.iter().flatten().next().map(|pick| &pick.example.content) {
                    Some(Content::Numbers(_)) => {
                        upload(&augmented(clients, *shape, augmentations, Example::numbers), &sizes, device)
                    }
                    Some(Content::Image(_)) => {
                        upload(&augmented(clients, *shape, augmentations, Example::pixels), &sizes, device)
                    }
                    _ => {
                        views = loader.views(clients.iter().flatten());
                        let mut rest = views.iter();
                        let pixels = padded(clients, |_, pixels| {
                            pixels.extend_from_slice(&rest.next().expect("each pick has a view").pixels)
                        });
                        upload(&pixels, &sizes, device)
                    }
                };
                Batch { input: shift.addcmul(&values, scale).to_kind(*kind), packing: None, keys, views }
            }
        }
    }

    /// Present for images.
    pub fn loader(&self) -> Option<&Loader> {
        if let Self::Images { loader, .. } = self { Some(loader) } else { None }
    }
}

impl Batch {
    pub fn pass<'a>(&'a self, weights: &'a dyn Weights) -> Pass<'a> {
        let keys = self.keys.as_ref().map(Tensor::shallow_clone);
        Pass { packing: self.packing.as_ref(), keys, ..Pass::plain(weights, self.input.device()) }
    }
}

fn augmented<T: Copy + Default>(
    clients: &[Vec<Pick>],
    shape: [i64; 3],
    changes: &[Augmentation],
    of: fn(&Example) -> &[T],
) -> Vec<T> {
    padded(clients, |pick, values| match pick.key {
        Some(key) => augment(of(pick.example), shape, changes, key, values),
        None => values.extend_from_slice(of(pick.example)),
    })
}

/// What `append` writes for each pick, client after client, with zeros to make the clients equally long.
pub fn padded<T: Clone + Default>(clients: &[Vec<Pick>], mut append: impl FnMut(&Pick, &mut Vec<T>)) -> Vec<T> {
    let of_client = |picks: &Vec<Pick>| {
        let mut values = Vec::new();
        picks.iter().for_each(|pick| append(pick, &mut values));
        values
    };
    let mut parts: Vec<Vec<T>> = clients.iter().map(of_client).collect();
    let longest = parts.iter().map(Vec::len).max().unwrap_or(0);
    parts.iter_mut().for_each(|part| part.resize(longest, T::default()));
    parts.concat()
}
