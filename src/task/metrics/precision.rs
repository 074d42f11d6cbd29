//! A detector's average precision, as COCO's evaluation defines it for boxes of all sizes.

use serde::{Deserialize, Serialize};

use super::{Metrics, Tally, ratio};
use crate::data::Bounds;
use crate::task::Found;

/// The overlaps that a find must reach: 0.5, 0.55, ..., 0.95.
const THRESHOLDS: usize = 10;
/// Of one class in one image.
const MOST_FINDS: usize = 100;
const RECALL_STEPS: usize = 100;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Find {
    class: u32,
    confidence: f32,
    /// A bit for each threshold at which it is right.
    hits: u16,
}

/// `found` has the most confident first. Each takes the free object of its class that it overlaps most.
pub fn count(boxes: &[Bounds], classes: &[u32], found: &[Found], tally: &mut Tally) {
    classes.iter().for_each(|&class| tally.add(class as usize, 1.0));
    let (mut found, mut taken) = (found.to_vec(), vec![0_u16; boxes.len()]);
    found.sort_by_key(|own| own.class);
    for &Found { bounds, class, confidence } in
        found.chunk_by(|a, b| a.class == b.class).flat_map(|own| own.iter().take(MOST_FINDS))
    {
        let alike = (0..boxes.len()).filter(|&object| classes[object] == class);
        let (overlaps, mut hits) = (Vec::from_iter(alike.map(|object| (object, bounds.overlap(boxes[object])))), 0);
        for threshold in 0..THRESHOLDS {
            let fits = |(object, overlap): &&(usize, f32)| {
                taken[*object] >> threshold & 1 == 0 && *overlap >= (10 + threshold) as f32 / 20.0
            };
            if let Some(&(object, _)) = overlaps.iter().filter(fits).max_by(|a, b| a.1.total_cmp(&b.1)) {
                taken[object] |= 1 << threshold;
                hits |= 1 << threshold;
            }
        }
        tally.finds.push(Find { class, confidence, hits });
    }
}

/// Each is a mean over the classes that have objects, and NaN if none has. Precision and recall are at an overlap of 0.5, of the finds that
/// have this `confidence`.
pub fn metrics(tally: &Tally, classes: usize, confidence: f32) -> Metrics {
    let mut finds = tally.finds.clone();
    // Ties must not fall in the order in which ranks met them.
    finds.sort_unstable_by(|a, b| {
        a.class.cmp(&b.class).then(b.confidence.total_cmp(&a.confidence)).then(a.hits.cmp(&b.hits))
    });
    let of_class = |class: usize| {
        let [start, end] = [class, class + 1].map(|class| finds.partition_point(|find| (find.class as usize) < class));
        let (own, objects) = (&finds[start..end], tally.get(class));
        let averages = Vec::from_iter((0..THRESHOLDS).map(|threshold| average_precision(own, threshold, objects)));
        let confident = &own[..own.partition_point(|find| find.confidence >= confidence)];
        let right = confident.iter().filter(|find| find.hits & 1 == 1).count() as f64;
        [
            averages[0],
            averages.iter().sum::<f64>() / THRESHOLDS as f64,
            ratio(right, confident.len() as f64),
            right / objects,
        ]
    };
    let scores = Vec::from_iter((0..classes).filter(|&class| tally.get(class) > 0.0).map(of_class));
    let [map50, map, precision, recall] =
        std::array::from_fn(|metric| scores.iter().map(|own| own[metric]).sum::<f64>() / scores.len() as f64);
    vec![
        ("map50", map50),
        ("map", map),
        ("precision", precision),
        ("recall", recall),
        ("fitness", 0.1 * map50 + 0.9 * map),
    ]
}

/// The mean, over recalls from 0 to 1, of the best precision at that recall or beyond.
fn average_precision(finds: &[Find], threshold: usize, objects: f64) -> f64 {
    let places = finds.iter().zip(1..).filter(|(find, _)| find.hits >> threshold & 1 == 1);
    let mut precisions = Vec::from_iter(places.zip(1..).map(|((_, place), right)| f64::from(right) / f64::from(place)));
    (1..precisions.len()).rev().for_each(|hit| precisions[hit - 1] = precisions[hit - 1].max(precisions[hit]));
    let recalls = Vec::from_iter((1..=precisions.len()).map(|right| right as f64 / objects));
    // A step is rounded as NumPy's `linspace` rounds it, since a recall often lies exactly on one.
    let at = |step: usize| {
        precisions.get(recalls.partition_point(|&recall| recall < step as f64 * (1.0 / RECALL_STEPS as f64)))
    };
    (0..=RECALL_STEPS).map(|step| at(step).unwrap_or(&0.0)).sum::<f64>() / (RECALL_STEPS + 1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn average_precision_is_that_of_pycocotools_however_the_images_are_divided() {
        #[derive(Deserialize)]
        struct Case {
            objects: Vec<(usize, u32, f32, f32, f32, f32)>,
            found: Vec<(usize, u32, f32, f32, f32, f32, f32)>,
            map: f64,
            map50: f64,
        }
        let mut case: Case =
            serde_json::from_str(include_str!("../../../tests/fixtures/vision/average_precision.json")).unwrap();
        case.found.sort_by(|a, b| b.6.total_cmp(&a.6));
        let mut tallies = [Tally::default(), Tally::default()];
        for image in 0..8 {
            let (boxes, classes): (Vec<_>, Vec<_>) = case
                .objects
                .iter()
                .filter(|own| own.0 == image)
                .map(|own| (Bounds([own.2, own.3, own.4, own.5]), own.1))
                .unzip();
            let found = case.found.iter().filter(|own| own.0 == image);
            let found = found.map(|own| Found {
                bounds: Bounds([own.2, own.3, own.4, own.5]),
                class: own.1,
                confidence: own.6,
            });
            count(&boxes, &classes, &Vec::from_iter(found), &mut tallies[image % 2]);
        }
        let scores = metrics(&tallies.iter().sum(), 5, 0.0);
        assert!((scores[0].1 - case.map50).abs() < 1e-9 && (scores[1].1 - case.map).abs() < 1e-9, "{scores:?}");
    }

    #[test]
    fn precision_and_recall_are_of_the_confident_finds() {
        let (boxes, mut tally) =
            ([0.0, 20.0, 40.0, 60.0].map(|left| Bounds([left, 0.0, left + 10.0, 10.0])), Tally::default());
        let found = [(0, 0.9), (0, 0.8), (1, 0.1)].map(|(object, confidence)| Found {
            bounds: boxes[object],
            class: 0,
            confidence,
        });
        count(&boxes, &[0; 4], &found, &mut tally);
        assert_eq!(metrics(&tally, 2, 0.25)[2..4], [("precision", 0.5), ("recall", 0.25)]);
    }
}
