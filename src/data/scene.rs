//! Images with boxes around their objects, and the square that a detector is shown of them.

use std::sync::Arc;

use anyhow::{Context, Result};
use image::{Rgb, RgbImage, imageops};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

use super::Augmentation;
use super::picture::{Picture, channels_first, resized};

const BACKGROUND: Rgb<u8> = Rgb([114; 3]);
/// How far hue, saturation and value may be scaled either way.
const COLOUR_GAINS: [f32; 3] = [0.015, 0.7, 0.4];
const SCALE_GAIN: f32 = 0.5;
/// As a share of the side.
const MOST_SHIFT: f32 = 0.1;
/// A box that a random change leaves narrower than this many pixels, or with less than this share of its area, is dropped.
const LEAST_SIDE: f32 = 2.0;
const LEAST_SHARE: f32 = 0.1;

/// Left, top, right and bottom, in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bounds(pub [f32; 4]);

impl Bounds {
    pub fn around([x, y]: [f32; 2], [width, height]: [f32; 2]) -> Self {
        Self([x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0])
    }

    pub fn size(self) -> [f32; 2] {
        [self.0[2] - self.0[0], self.0[3] - self.0[1]]
    }

    pub fn area(self) -> f32 {
        self.size()[0] * self.size()[1]
    }

    /// The intersection over the union.
    pub fn overlap(self, Self(other): Self) -> f32 {
        let shared = |axis: usize| (self.0[axis + 2].min(other[axis + 2]) - self.0[axis].max(other[axis])).max(0.0);
        let both = shared(0) * shared(1);
        both / (self.area() + Self(other).area() - both).max(f32::MIN_POSITIVE)
    }

    /// Its part within an image of this width and height.
    pub fn within(self, size: [u32; 2]) -> Self {
        self.moved(|axis, at| at.clamp(0.0, size[axis] as f32))
    }

    fn moved(self, to: impl Fn(usize, f32) -> f32) -> Self {
        Self(std::array::from_fn(|edge| to(edge % 2, self.0[edge])))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scene {
    pub picture: Picture,
    /// Width and height.
    pub size: [u32; 2],
    pub boxes: Vec<Bounds>,
}

/// A box, and its class.
pub type Object = (Bounds, u32);

/// Where a scene lies in the square: across and down, its first pixel and its length.
#[derive(Clone, Copy)]
struct Placement([[i64; 2]; 2]);

impl Scene {
    /// From the square that shows it unchanged to its own pixels.
    pub fn from_square(&self, bounds: Bounds, side: u32) -> Bounds {
        let Placement(spans) = self.placed(side as f32, [side as f32 / 2.0; 2], [0.5; 2]);
        let own = |axis: usize, at: f32| (at - spans[axis][0] as f32) * self.size[axis] as f32 / spans[axis][1] as f32;
        bounds.moved(own).within(self.size)
    }

    /// With its longer side scaled to `length`, and at `point` the spot that lies these shares across and down it.
    fn placed(&self, length: f32, point: [f32; 2], shares: [f32; 2]) -> Placement {
        Placement([0, 1].map(|axis| {
            let own = (self.size[axis] as f32 * length / self.size[0].max(self.size[1]) as f32).round().max(1.0);
            [(point[axis] - shares[axis] * own).floor() as i64, own as i64]
        }))
    }

    /// Only the part that shows is scaled.
    fn paint(&self, square: &mut RgbImage, Placement(spans): Placement) -> Result<()> {
        let shown = spans.map(|[start, length]| [start.max(0), (start + length).min(square.width().into())]);
        if shown.iter().any(|[first, end]| first >= end) {
            return Ok(());
        }
        let image = self.picture.decode()?;
        let part = [(0, image.width()), (1, image.height())].map(|(axis, own)| {
            let ([start, length], [first, end]) = (spans[axis], shown[axis]);
            [first - start, end - first].map(|pixels| pixels as f64 * f64::from(own) / length as f64)
        });
        let scaled = resized(&image, part, shown.map(|[first, end]| (end - first) as u32), false)?;
        imageops::replace(square, &scaled, shown[0][0], shown[1][0]);
        Ok(())
    }
}

/// The square's bytes, channels first, and its objects. It shows one scene, or four as a mosaic, each with its classes.
pub fn compose(
    scenes: &[(Arc<Scene>, Vec<u32>)],
    side: u32,
    changes: &[Augmentation],
    key: u64,
) -> Result<(Vec<u8>, Vec<Object>)> {
    let (mut random, length) = (ChaCha8Rng::seed_from_u64(key), side as f32);
    let mut draw = |change, most: f32| most * random.random_range(-1.0..1.0_f32) * f32::from(changes.contains(&change));
    let scale = 1.0 + draw(Augmentation::Scale, SCALE_GAIN);
    let centre = [(); 2]
        .map(|()| length * (0.5 + draw(Augmentation::Scale, MOST_SHIFT) + scale * draw(Augmentation::Mosaic, 0.5)));
    let (mut square, mut objects) = (RgbImage::from_pixel(side, side, BACKGROUND), Vec::new());
    for (quarter, (scene, classes)) in scenes.iter().enumerate() {
        // The four of a mosaic meet with a corner each.
        let shares = if scenes.len() == 1 { [0.5; 2] } else { [quarter % 2, quarter / 2].map(|far| 1.0 - far as f32) };
        let placement @ Placement(spans) = scene.placed(length * scale, centre, shares);
        scene.paint(&mut square, placement).with_context(|| scene.picture.complaint())?;
        for (bounds, &class) in scene.boxes.iter().zip(classes) {
            let whole =
                bounds.moved(|axis, at| spans[axis][0] as f32 + at * spans[axis][1] as f32 / scene.size[axis] as f32);
            let shown = whole.within([side; 2]);
            let is_plain =
                shown.size().iter().all(|&own| own > LEAST_SIDE) && shown.area() > LEAST_SHARE * whole.area();
            objects.extend((is_plain || shown == whole).then_some((shown, class)));
        }
    }
    if changes.contains(&Augmentation::Colour) {
        let gains = COLOUR_GAINS.map(|most| 1.0 + draw(Augmentation::Colour, most));
        square.pixels_mut().for_each(|Rgb(pixel)| *pixel = tinted(*pixel, gains));
    }
    if draw(Augmentation::Flip, 1.0) > 0.0 {
        imageops::flip_horizontal_in_place(&mut square);
        for (Bounds([left, _, right, _]), _) in &mut objects {
            (*left, *right) = (length - *right, length - *left);
        }
    }
    Ok((channels_first(&square, 3), objects))
}

/// With its hue, saturation and value scaled.
fn tinted(pixel: [u8; 3], gains: [f32; 3]) -> [u8; 3] {
    let [red, green, blue] = pixel.map(f32::from);
    let (value, least) = (red.max(green).max(blue), red.min(green).min(blue));
    let (sextant, lead) = match value {
        _ if value == red => (if green < blue { 6.0 } else { 0.0 }, green - blue),
        _ if value == green => (2.0, blue - red),
        _ => (4.0, red - green),
    };
    let hue = (sextant + lead / (value - least).max(1.0)) * gains[0];
    let (saturation, value) = (((value - least) / value.max(1.0) * gains[1]).min(1.0), (value * gains[2]).min(255.0));
    [5.0, 3.0, 1.0].map(|phase| {
        let turn = phase + hue - 6.0 * ((phase + hue) / 6.0) as i32 as f32;
        (value - value * saturation * turn.min(4.0 - turn).clamp(0.0, 1.0) + 0.5) as u8
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Black, with one object that fills its box with its class's colour.
    fn scene(class: u32, [width, height]: [usize; 2]) -> (Arc<Scene>, Vec<u32>) {
        let is_inside = |at: usize| (10..30).contains(&(at % width)) && (5..25).contains(&(at / width % height));
        let bytes =
            (0..3 * width * height).map(|at| 255 * u8::from(is_inside(at) && at / (width * height) == class as usize));
        let (picture, size) = (Picture::Pixels([3, height, width], bytes.collect()), [width as u32, height as u32]);
        (Scene { picture, size, boxes: vec![Bounds([10.0, 5.0, 30.0, 25.0])] }.into(), vec![class])
    }

    #[test]
    fn a_letterbox_keeps_the_proportions_and_can_be_undone() {
        let scenes = [scene(0, [64, 32])];
        let (pixels, objects) = compose(&scenes, 128, &[], 0).unwrap();
        assert_eq!(objects, [(Bounds([20.0, 42.0, 60.0, 82.0]), 0)]);
        assert_eq!([31, 32, 95, 96].map(|row| pixels[row * 128]), [114, 0, 0, 114]);
        assert_eq!(scenes[0].0.from_square(objects[0].0, 128), scenes[0].0.boxes[0]);
    }

    #[test]
    fn boxes_follow_their_objects_through_every_change() {
        let scenes = [scene(0, [64, 32]), scene(1, [40, 60]), scene(2, [50, 50]), scene(0, [33, 47])];
        let (changes, mut seen) = ([Augmentation::Flip, Augmentation::Scale, Augmentation::Mosaic], 0);
        for key in 0..100 {
            let shown = if key % 2 == 0 { (&scenes[..], &changes[..]) } else { (&scenes[..1], &changes[..2]) };
            let (pixels, objects) = compose(shown.0, 64, shown.1, key).unwrap();
            for (Bounds(edges), class) in objects {
                let at = |x: f32, y: f32| pixels[(class as usize * 64 + y as usize) * 64 + x as usize];
                let [left, top, right, bottom] = edges;
                let (x, y) = ((left + right) / 2.0, (top + bottom) / 2.0);
                assert!(
                    [at(left + 1.0, y), at(right - 1.0, y), at(x, top + 1.0), at(x, bottom - 1.0)]
                        .iter()
                        .all(|&own| own > 127)
                );
                assert!(left < 2.0 || at(left - 2.0, y) < 127, "{key}");
                seen += 1;
            }
        }
        assert!(seen > 100);
    }

    #[test]
    fn a_tint_scales_hue_saturation_and_value() {
        for pixel in [[0, 0, 0], [200, 10, 90], [3, 250, 250], [90, 80, 255], [255, 0, 1]] {
            assert_eq!(tinted(pixel, [1.0; 3]), pixel);
        }
        assert_eq!(tinted([200, 100, 0], [1.0, 0.5, 0.5]), [100, 75, 50]);
        assert_eq!(tinted([0, 200, 0], [2.0, 1.0, 1.0]), [0, 0, 200]);
    }
}
