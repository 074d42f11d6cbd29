//! Random changes to a training image.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MOST_SHIFT: i64 = 4;

/// An item of `data.augment`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Augmentation {
    /// Pads with four black pixels on each side, and crops to the old size.
    Crop,
    /// Mirrors half of the images.
    Flip,
    /// For detection: scales hue, saturation and value at random.
    #[serde(alias = "color")]
    Colour,
    /// For detection: scales by 0.5 to 1.5, and shifts by up to a tenth of the side.
    Scale,
    /// For detection: shows the image with three more of the same client's.
    Mosaic,
}

/// Appends the image as `key` has it changed.
pub fn augment<T: Copy + Default>(
    pixels: &[T],
    [_, height, width]: [i64; 3],
    augmentations: &[Augmentation],
    key: u64,
    into: &mut Vec<T>,
) {
    if augmentations.is_empty() {
        return into.extend_from_slice(pixels);
    }
    let (mut random, most) =
        (ChaCha8Rng::seed_from_u64(key), if augmentations.contains(&Augmentation::Crop) { MOST_SHIFT } else { 0 });
    let [down, across] = [(); 2].map(|()| random.random_range(-most..=most));
    let flips = augmentations.contains(&Augmentation::Flip) && random.random();
    for plane in pixels.chunks((height * width) as usize) {
        for row in down..down + height {
            let pixel = |column: i64| {
                let column = across + if flips { width - 1 - column } else { column };
                if (0..height).contains(&row) && (0..width).contains(&column) {
                    plane[(row * width + column) as usize]
                } else {
                    T::default()
                }
            };
            into.extend((0..width).map(pixel));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_crop_and_mirror_image_occurs_and_all_channels_move_alike() {
        let (plane, mut seen) = (Vec::from_iter(1..=100_u8), BTreeSet::new());
        for key in 0..3000 {
            let mut changed = Vec::new();
            augment(&plane.repeat(2), [2, 10, 10], &[Augmentation::Crop, Augmentation::Flip], key, &mut changed);
            assert!(
                changed[..100] == changed[100..]
                    && changed[55].abs_diff(changed[54]) == 1
                    && changed[55] - changed[45] == 10
            );
            seen.insert(changed);
        }
        assert_eq!(seen.len(), 9 * 9 * 2);
    }
}
