//! From an image's scores to its objects.

use tch::Tensor;

use crate::compute::download;
use crate::data::Bounds;
use crate::model::LEVELS;
use crate::task::Found;

const MOST_CANDIDATES: usize = 30_000;
const MOST_FOUND: usize = 300;

/// One for each anchor and class that is above the `least` confidence, the most confident first.
pub fn candidates(scores: &Tensor, side: u32, least: f32) -> Vec<Found> {
    let anchors = LEVELS.iter().flat_map(|level| {
        let cells = side / level.stride;
        (0..cells * cells).flat_map(move |cell| {
            level.anchors.map(|anchor| ([cell % cells, cell / cells], anchor, level.stride as f32))
        })
    });
    let (shares, mut found) = (download::<f32>(&scores.sigmoid()), Vec::new());
    for (own, (cell, anchor, stride)) in
        shares.chunks(scores.size()[1] as usize).zip(anchors).filter(|(own, _)| own[4] > least)
    {
        let centre = [0, 1].map(|axis| (2.0 * own[axis] - 0.5 + cell[axis] as f32) * stride);
        let bounds = Bounds::around(centre, [0, 1].map(|axis| (2.0 * own[2 + axis]).powi(2) * anchor[axis]));
        // A lone class has no loss, so its score says nothing.
        let classes = if own.len() > 6 { &own[5..] } else { &[1.0] };
        let each = classes.iter().zip(0..).map(|(share, class)| Found { bounds, class, confidence: own[4] * share });
        found.extend(each.filter(|own| own.confidence > least));
    }
    found.sort_by(|a, b| b.confidence.total_cmp(&a.confidence));
    found.truncate(MOST_CANDIDATES);
    found
}

/// Without those that overlap a more confident one of their class by more than `most`.
pub fn suppressed(candidates: Vec<Found>, most: f32) -> Vec<Found> {
    let mut kept: Vec<Found> = Vec::new();
    for own in candidates {
        if kept.len() < MOST_FOUND
            && !kept.iter().any(|other| other.class == own.class && other.bounds.overlap(own.bounds) > most)
        {
            kept.push(own);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_anchor_gives_its_cell_and_its_size_and_only_the_best_of_a_class_stays() {
        let scores = Tensor::zeros([63, 7], tch::kind::FLOAT_CPU);
        drop(scores.narrow(1, 4, 3).fill_(-20));
        // The second anchor of the cells (1, 2) and (2, 2), of the finest level.
        for (place, values) in [(28, [20.0, 2.0, 0.0]), (31, [20.0, 1.0, -20.0])] {
            scores.get(place).narrow(0, 4, 3).copy_(&Tensor::from_slice(&values));
        }
        let found = |overlap| {
            Vec::from_iter(
                suppressed(candidates(&scores, 32, 0.001), overlap).iter().map(|own| (own.bounds.0, own.class)),
            )
        };
        let [first, second] = [[4.0, 5.0, 20.0, 35.0], [12.0, 5.0, 28.0, 35.0]];
        assert_eq!(found(0.34), [(first, 0), (second, 0), (first, 1)]);
        assert_eq!(found(0.33), [(first, 0), (first, 1)]);
    }
}
