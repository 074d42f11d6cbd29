//! The metrics of one class for each example, as scikit-learn computes them.

use super::{Metrics, Tally, ratio};

/// Each class has three counts.
const TRUE: usize = 0;
const PREDICTED: usize = 1;
const BOTH: usize = 2;

/// A prediction past the last class is an answer that names none.
pub fn count(target: usize, predicted: usize, tally: &mut Tally) {
    tally.add(3 * target + TRUE, 1.0);
    tally.add(3 * predicted + PREDICTED, 1.0);
    tally.add(3 * target + BOTH, f64::from(target == predicted));
}

/// F1 is the mean over the classes that occur or are predicted, and the correlation is Gorodkin's.
pub fn metrics(tally: &Tally, classes: usize) -> Metrics {
    let counts =
        Vec::from_iter((0..=classes).map(|class| [TRUE, PREDICTED, BOTH].map(|count| tally.get(3 * class + count))));
    let sum = |term: fn(&[f64; 3]) -> f64| counts.iter().map(term).sum::<f64>();
    let (all, correct) = (sum(|class| class[TRUE]), sum(|class| class[BOTH]));
    let covariance = correct * all - sum(|class| class[TRUE] * class[PREDICTED]);
    let variances =
        (all * all - sum(|class| class[TRUE].powi(2))) * (all * all - sum(|class| class[PREDICTED].powi(2)));
    let present = counts[..classes].iter().filter(|class| class[TRUE] + class[PREDICTED] > 0.0);
    let scores = Vec::from_iter(present.map(|class| 2.0 * class[BOTH] / (class[TRUE] + class[PREDICTED])));
    vec![
        ("accuracy", correct / all),
        ("f1", scores.iter().sum::<f64>() / scores.len() as f64),
        ("matthews", ratio(covariance, variances.sqrt())),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metrics_equal_scikit_learns() {
        let mut tally = Tally::default();
        for (target, predicted) in [0, 0, 0, 1, 1, 2, 2].into_iter().zip([0, 0, 1, 1, 0, 1, 0]) {
            count(target, predicted, &mut tally);
        }
        // F1 is 4/7, 2/5 and 0. The correlation is (3 * 7 - 18) / sqrt((49 - 17) * (49 - 25)).
        let expected = [("accuracy", 3.0 / 7.0), ("f1", (4.0 / 7.0 + 0.4) / 3.0), ("matthews", 3.0 / 768f64.sqrt())];
        assert_eq!(metrics(&tally, 4), expected);
    }
}
