//! The gradient of one step of a group.

use super::batches;
use crate::compute::{Active, LossScale, download, upload};
use crate::task::{Learner, Outcome, Pick};

/// Gives `active` that of each member's mean loss over its `picks`. The batches' outcomes are added to `outcomes`.
///
/// In fp16 each member has a loss scale. A step that overflows is repeated with a lower one: a round has too few steps
/// to skip any.
pub fn of_step<'e>(
    learner: &Learner,
    picks: &[&Vec<Pick<'e>>],
    batch_size: usize,
    active: &Active,
    loss_scales: &mut [LossScale],
    outcomes: &mut Vec<Outcome<'e>>,
) {
    let (earlier, scaled) = (outcomes.len(), picks.len().min(loss_scales.len()));
    let loss_scales = &mut loss_scales[..scaled];
    let statistics = (scaled > 0).then(|| active.statistics.copy());
    loop {
        let factors =
            Vec::from_iter((0..picks.len()).map(|member| loss_scales.get(member).map_or(1.0, |scale| scale.factor)));
        let scales =
            Vec::from_iter(picks.iter().zip(&factors).map(|(picks, factor)| factor / learner.divisor(picks) as f32));
        outcomes.truncate(earlier);
        active.begin_step();
        outcomes.extend(batches::passes(picks, batch_size).map(|clients| learner.learn(clients, active, &scales)));
        if loss_scales.is_empty() {
            return;
        }
        let gradients = active.gradients();
        let sums: Vec<f32> = download(&gradients.sum_dim_intlist(1, false, None));
        let overflowed = loss_scales.iter_mut().zip(sums).filter(|(_, sum)| !sum.is_finite());
        if overflowed.fold(false, |any, (scale, _)| scale.lower() | any) {
            statistics.iter().for_each(|before| active.statistics.shallow_clone().copy_(before));
            continue;
        }
        loss_scales.iter_mut().for_each(LossScale::count_step);
        drop(gradients.shallow_clone().g_div_(&upload(&factors, &[-1, 1], learner.device)));
        return;
    }
}
