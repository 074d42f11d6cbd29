//! YOLOv5's loss. A batch's is the mean of its images', each of which carries its own matches' part.

use std::f64::consts::PI;

use tch::{Kind, Reduction, Tensor};

use crate::compute::upload;
use crate::data::{Bounds, Object};
use crate::model::{LEVELS, Level};

/// By how much a box's width and its height may differ from an anchor's.
const MOST_RATIO: f32 = 4.0;
const BOX_WEIGHT: f64 = 0.05;
const OBJECT_WEIGHTS: [f32; 3] = [4.0, 1.0, 0.4];
/// For each class that there is.
const CLASS_WEIGHT: f64 = 0.5 / 80.0;
const EPSILON: f64 = 1e-7;

/// An anchor that is to find an object. Lengths are in cells of its level.
struct Match {
    image: usize,
    /// Among the image's anchors.
    place: usize,
    class: u32,
    /// The object's centre from the cell's corner, its size, and the anchor's size.
    numbers: [[f32; 2]; 3],
    /// Its share of the mean over its level's matches, times the images of its batch.
    weight: f32,
}

pub fn fits(size: [f32; 2], anchor: [f32; 2]) -> bool {
    size.iter().zip(anchor).all(|(own, anchor)| (own / anchor).max(anchor / own) < MOST_RATIO)
}

pub fn of_images(scores: &Tensor, batches: &[Vec<&[Object]>], side: u32) -> Tensor {
    let ((images, anchors, outputs), device) = (scores.size3().expect("each anchor has scores"), scores.device());
    let (mut matches, mut object_weights, classes) = (Vec::new(), Vec::new(), outputs - 5);
    for (level, weight) in LEVELS.iter().zip(OBJECT_WEIGHTS) {
        for (batch, first_image) in batches.iter().zip((0..).step_by(images as usize / batches.len())) {
            let earlier = matches.len();
            for (objects, image) in batch.iter().zip(first_image..) {
                let known = objects.iter().filter(|(_, class)| i64::from(*class) < classes);
                known.for_each(|&object| matches.extend(assign(object, image, level, object_weights.len(), side)));
            }
            let own = &mut matches[earlier..];
            let share = batch.len() as f32 / own.len() as f32;
            own.iter_mut().for_each(|own| own.weight = share);
        }
        let count = level.anchors.len() * (side / level.stride).pow(2) as usize;
        object_weights.extend(std::iter::repeat_n(weight / count as f32, count));
    }
    let indices = |of: &dyn Fn(&Match) -> usize| {
        upload(&Vec::from_iter(matches.iter().map(|own| of(own) as i64)), &[matches.len() as i64], device)
    };
    let places = indices(&|own| own.image * anchors as usize + own.place);
    let numbers = Vec::from_iter(matches.iter().flat_map(|own| own.numbers.into_iter().flatten().chain([own.weight])));
    let numbers = upload(&numbers, &[matches.len() as i64, 7], device).split(2, 1);

    let matched = scores.flatten(0, 1).index_select(0, &places);
    let shares = matched.narrow(1, 0, 4).sigmoid() * 2.0;
    let found = [shares.narrow(1, 0, 2) - 0.5, shares.narrow(1, 2, 2).square() * &numbers[2]];
    let overlaps = complete_overlap(&found, &numbers[..2]);
    let mut of_matches = (1.0_f64 - &overlaps) * BOX_WEIGHT;
    if classes > 1 {
        let wanted =
            indices(&|own| own.class as usize).unsqueeze(1).eq_tensor(&Tensor::arange(classes, (Kind::Int64, device)));
        of_matches +=
            binary_losses(&matched.narrow(1, 5, classes), &wanted).sum_dim_intlist(1, false, None) * CLASS_WEIGHT;
    }
    // An anchor that several objects share is to tell the best of its overlaps.
    let wanted = Tensor::zeros([images * anchors], (Kind::Float, device)).internal_scatter_reduce(
        0,
        &places,
        &overlaps.detach(),
        "amax",
        true,
    );
    let of_objects = binary_losses(&scores.select(2, 4), &wanted.view([images, anchors])).mv(&upload(
        &object_weights,
        &[-1],
        device,
    ));
    of_objects.index_add(0, &indices(&|own| own.image), &(of_matches * numbers[3].squeeze_dim(1)))
}

/// The anchors that fit the object, in its own cell and in the nearer neighbours across and down.
fn assign(
    (bounds @ Bounds(edges), class): Object,
    image: usize,
    level: &Level,
    first_place: usize,
    side: u32,
) -> Vec<Match> {
    let (stride, cells) = (level.stride as f32, (side / level.stride) as f32);
    let centre = [0, 1].map(|axis| (edges[axis] + edges[axis + 2]) / 2.0 / stride);
    let own = centre.map(|at| at.floor().min(cells - 1.0));
    let neighbour = |axis: usize| {
        let mut cell = own;
        cell[axis] += if centre[axis] - own[axis] < 0.5 { -1.0 } else { 1.0 };
        (0.0..cells).contains(&cell[axis]).then_some(cell)
    };
    let mut matches = Vec::new();
    for (number, &anchor) in level.anchors.iter().enumerate().filter(|(_, anchor)| fits(bounds.size(), **anchor)) {
        for cell in [Some(own), neighbour(0), neighbour(1)].into_iter().flatten() {
            let place = first_place + (cell[1] * cells + cell[0]) as usize * level.anchors.len() + number;
            let [size, anchor] = [bounds.size(), anchor].map(|size| size.map(|length| length / stride));
            matches.push(Match {
                image,
                place,
                class,
                numbers: [[0, 1].map(|axis| centre[axis] - cell[axis]), size, anchor],
                weight: 0.0,
            });
        }
    }
    matches
}

/// CIoU (Zheng et al., 2020, arXiv:1911.08287) of boxes that are each a centre and a size, `[boxes, 2]`.
fn complete_overlap(found: &[Tensor], wanted: &[Tensor]) -> Tensor {
    let [[low, high], [wanted_low, wanted_high]] =
        [found, wanted].map(|own| [&own[0] - &own[1] / 2.0, &own[0] + &own[1] / 2.0]);
    let area = |size: &Tensor| size.select(1, 0) * size.select(1, 1);
    let squared = |vector: Tensor| vector.square().sum_dim_intlist(1, false, None);
    let angle = |size: &Tensor| (size.select(1, 0) / (size.select(1, 1) + EPSILON)).atan();
    let both = area(&(high.minimum(&wanted_high) - low.maximum(&wanted_low)).clamp_min(0));
    let overlap = &both / (area(&found[1]) + area(&wanted[1]) - &both + EPSILON);
    let diagonal = squared(high.maximum(&wanted_high) - low.minimum(&wanted_low)) + EPSILON;
    let unlikeness = (angle(&wanted[1]) - angle(&found[1])).square() * (4.0 / (PI * PI));
    // As in the paper, this factor has no gradient.
    let factor = (&unlikeness / (&unlikeness - &overlap + (1.0 + EPSILON))).detach();
    overlap - squared(&found[0] - &wanted[0]) / diagonal - unlikeness * factor
}

fn binary_losses(scores: &Tensor, wanted: &Tensor) -> Tensor {
    scores.binary_cross_entropy_with_logits(&wanted.to_kind(Kind::Float), None::<Tensor>, None, Reduction::None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compute::{download, read_tensor};

    #[test]
    fn the_loss_and_its_gradient_are_those_of_one_box_at_a_time() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/vision/yolo_loss.safetensors");
        let [scores, objects, loss, gradient] =
            ["scores", "objects", "loss", "gradient"].map(|name| read_tensor(file.as_ref(), name).unwrap());
        let objects = download::<f32>(&objects);
        let of_image = |image: f32| {
            let own = objects.chunks(6).filter(|own| own[0] == image);
            Vec::from_iter(own.map(|own| (Bounds([own[1], own[2], own[3], own[4]]), own[5] as u32)))
        };
        // A second client, with one image and two rows of filling, changes nothing for the first.
        let (objects, scores) = ([0.0, 1.0, 2.0].map(of_image), scores.repeat([2, 1, 1]).set_requires_grad(true));
        let found = of_images(&scores, &[objects.iter().map(Vec::as_slice).collect(), vec![&objects[2]]], 64)
            .narrow(0, 0, 3)
            .sum(None);
        found.backward();
        assert!(
            found.allclose(&loss, 1e-5, 0.0, false)
                && scores.grad().narrow(0, 0, 3).allclose(&gradient, 1e-3, 1e-7, false)
        );
        assert!(of_images(&scores, &[vec![&[]]], 64).isfinite().all().int64_value(&[]) == 1);
    }
}
