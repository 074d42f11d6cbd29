//! The gradient of one step of a group.

use tch::Tensor;

use crate::compute::{Active, LossScale, download, upload};
use crate::task::{Learner, Outcome, Pick};

/// Of each member's mean loss over its `picks`, `[members, values]`. The batches' outcomes are added to `outcomes`.
///
/// In fp16 each member has a loss scale. A step that overflows is repeated with a lower one: a round has too few steps
/// to skip any.
pub fn of_step<'a, 'e>(
    learner: &Learner,
    picks: &[&Vec<Pick<'e>>],
    batch_size: usize,
    active: &'a Active,
    loss_scales: &mut [LossScale],
    outcomes: &mut Vec<Outcome<'e>>,
) -> &'a Tensor {
    let (earlier, scaled) = (outcomes.len(), picks.len().min(loss_scales.len()));
    let loss_scales = &mut loss_scales[..scaled];
    loop {
        let terms = |picks: &[Pick]| picks.iter().map(|pick| learner.terms(pick.example)).sum::<usize>();
        let factors =
            Vec::from_iter((0..picks.len()).map(|member| loss_scales.get(member).map_or(1.0, |scale| scale.factor)));
        let scales = Vec::from_iter(picks.iter().zip(&factors).map(|(picks, factor)| factor / terms(picks) as f32));
        outcomes.truncate(earlier);
        for batch in 0..picks.iter().map(|picks| picks.len().div_ceil(batch_size)).max().unwrap_or(0) {
            let clients = picks.iter().map(|picks| picks.chunks(batch_size).nth(batch).unwrap_or_default().to_vec());
            outcomes.push(learner.learn(clients.collect(), active, &scales));
        }
        let gradients = active.finish_step().1;
        if loss_scales.is_empty() {
            return gradients;
        }
        let sums: Vec<f32> = download(&gradients.sum_dim_intlist(1, false, None));
        let overflowed = loss_scales.iter_mut().zip(sums).filter(|(_, sum)| !sum.is_finite());
        if overflowed.fold(false, |any, (scale, _)| scale.lower() | any) {
            continue;
        }
        loss_scales.iter_mut().for_each(LossScale::count_step);
        drop(gradients.shallow_clone().g_div_(&upload(&factors, &[-1, 1], learner.device)));
        return gradients;
    }
}
