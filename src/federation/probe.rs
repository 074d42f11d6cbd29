//! A group's losses near a point, by forward passes alone.

use std::ops::Range;

use super::{Group, batches};
use crate::activity;
use crate::compute::{Point, Shift};
use crate::task::{Pick, Tally};

impl Group<'_> {
    /// For each of these members, and then for each shift of the point: the tally of the member's examples of one step.
    /// Dropout is off.
    pub fn probe(&self, point: &Point, shifts: &[Shift], members: Range<usize>, step: usize) -> Vec<Vec<Tally>> {
        let (worker, batch_size) = (self.worker, self.population.settings.batch_size.get());
        let steps = Vec::from_iter(self.steps[members].iter().map(|steps| &steps[step]));
        let (copies, mut outcomes) = (worker.copies_that_fit(steps.len()), Vec::new());
        for (some, first) in shifts.chunks(copies).zip((0..).step_by(copies)) {
            let weights = point.shifted(&worker.frozen, some);
            for batches in batches::passes(&steps, batch_size) {
                let for_shift = |shift: usize| {
                    let owned = batches.iter().enumerate().flat_map(|(member, batch)| {
                        batch.iter().map(move |&pick| Pick { owner: member * shifts.len() + shift, ..pick })
                    });
                    owned.collect()
                };
                outcomes.push(worker.learner.evaluate((first..first + some.len()).map(for_shift).collect(), &weights));
            }
        }
        activity::advance(steps.iter().map(|picks| picks.len()).sum());
        let mut tallies = vec![Tally::default(); steps.len() * shifts.len()];
        worker.learner.tally(&outcomes, &mut tallies);
        tallies.chunks(shifts.len()).map(<[Tally]>::to_vec).collect()
    }
}
