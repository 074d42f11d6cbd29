//! The clients: who takes part in a round, and on which worker.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rand::seq::index;

use super::client::ClientSettings;
use crate::compute::{Purpose, Seed};
use crate::task::Example;

/// All clients, and how they train.
#[derive(Clone, Copy)]
pub struct Population<'a> {
    pub examples: &'a [Example],
    /// Each client's example numbers.
    pub partition: &'a [Vec<u32>],
    pub settings: &'a ClientSettings,
    pub per_round: usize,
    pub seed: Seed,
}

impl<'a> Population<'a> {
    /// Uniformly without replacement, in ascending order.
    pub(super) fn draw(&self, round: usize) -> Vec<usize> {
        let mut random = self.seed.stream(Purpose::Cohort, [round, 0]);
        let mut cohort = index::sample(&mut random, self.partition.len(), self.per_round).into_vec();
        cohort.sort_unstable();
        cohort
    }

    pub(super) fn examples_of(&self, client: usize) -> impl Iterator<Item = &'a Example> {
        self.partition[client].iter().map(|&example| &self.examples[example as usize])
    }

    /// The rows that the client is expected to pass through the model in a round.
    pub(super) fn cost(&self, client: usize) -> usize {
        let (examples, rows) =
            (self.partition[client].len(), self.examples_of(client).map(Example::rows).sum::<usize>());
        rows.saturating_mul(self.settings.examples_a_round(examples)) / examples
    }
}

/// Gives each item, the costliest first, to the worker that has least so far.
pub fn deal<T>(mut items: Vec<(usize, T)>, workers: usize) -> Vec<Vec<T>> {
    items.sort_by_key(|(cost, _)| Reverse(*cost));
    let mut loads: BinaryHeap<Reverse<(usize, usize)>> = (0..workers).map(|worker| Reverse((0, worker))).collect();
    let mut hands: Vec<Vec<T>> = (0..workers).map(|_| Vec::new()).collect();
    for (cost, item) in items {
        let Reverse((load, worker)) = &mut *loads.peek_mut().expect("there is a worker");
        *load += cost;
        hands[*worker].push(item);
    }
    hands
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_costly_client_gets_a_worker_to_itself() {
        assert_eq!(deal(vec![(2, 'a'), (3, 'b'), (9, 'c'), (4, 'd')], 2), [vec!['c'], vec!['d', 'b', 'a']]);
    }

    #[test]
    fn cohorts_are_uniform_and_follow_the_seed() {
        let (partition, settings) = (vec![Vec::new(); 20], ClientSettings::default());
        let population = |seed| Population {
            examples: &[],
            partition: &partition,
            settings: &settings,
            per_round: 5,
            seed: Seed(seed),
        };
        let mut counts = [0; 20];
        (1..=4000).flat_map(|round| population(0).draw(round)).for_each(|client| counts[client] += 1);
        // The mean is 1000 and the deviation 27.
        assert!(counts.iter().all(|count| (900..1100).contains(count)), "{counts:?}");
        assert_ne!(population(0).draw(1), population(1).draw(1));
    }
}
