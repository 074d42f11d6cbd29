//! Who takes part in a round, and on which worker.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use rand::seq::index;
use rand_distr::{Binomial, Distribution};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::population::Population;
use crate::compute::Purpose;

/// The `selection` choice.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Selection {
    /// Without replacement.
    Uniform {},
    /// One after another without replacement, each in proportion to its examples.
    BySize {},
    /// In the order of their ids, going on where the last round stopped.
    InTurn {},
    /// Each client on its own, with the probability that gives `clients_per_round` on average.
    Poisson {},
}

impl Selection {
    /// In ascending order. The time that it takes does not grow with the population.
    pub(super) fn draw(self, population: &Population, round: usize) -> Vec<usize> {
        let (clients, count) = (population.count(), population.clients.per_round);
        let random = &mut population.seed.stream(Purpose::Cohort, [round, 0]);
        let mut cohort = match self {
            Self::Uniform {} => index::sample(random, clients, count).into_vec(),
            Self::BySize {} => {
                // A client that is drawn again is passed over, which is the same as drawing among the rest.
                let (sizes, mut drawn) = (population.clients.by_size(), BTreeSet::new());
                while drawn.len() < count {
                    drawn.insert(sizes.sample(random));
                }
                drawn.into_iter().collect()
            }
            Self::InTurn {} => (0..count).map(|place| ((round - 1) * count + place) % clients).collect(),
            Self::Poisson {} => {
                let size = Binomial::new(clients as u64, count as f64 / clients as f64)
                    .expect("it is a probability")
                    .sample(random);
                index::sample(random, clients, size as usize).into_vec()
            }
        };
        cohort.sort_unstable();
        cohort
    }
}

/// Who takes part in a round.
pub struct Cohort {
    pub round: usize,
    /// Those that train, in ascending order.
    pub members: Vec<Member>,
    /// Those that were sent the model, and send nothing back.
    pub dropped: Vec<usize>,
}

/// A client's part in a round.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Member {
    pub client: usize,
    /// Its weight in the mean.
    pub share: f32,
    pub attacks: bool,
}

impl Cohort {
    /// Their places among the members.
    pub fn attackers(&self) -> Vec<usize> {
        (0..self.members.len()).filter(|&place| self.members[place].attacks).collect()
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
    use crate::compute::Seed;
    use crate::federation::{ClientSettings, Clients};

    #[test]
    fn one_costly_client_gets_a_worker_to_itself() {
        assert_eq!(deal(vec![(2, 'a'), (3, 'b'), (9, 'c'), (4, 'd')], 2), [vec!['c'], vec!['d', 'b', 'a']]);
    }

    /// The cohorts of 4,000 rounds, from 20 clients of which client `c` has `c + 1` examples.
    fn cohorts(selection: Selection, per_round: usize, seed: u64) -> Vec<Vec<usize>> {
        let clients = &Clients { train: (1..=20).map(|size| vec![0; size]).collect(), per_round, ..Clients::default() };
        let population = Population {
            held_out: [0; 2],
            examples: &[],
            clients,
            settings: &ClientSettings::default(),
            rounds: 0,
            seed: Seed(seed),
        };
        (1..=4000).map(|round| selection.draw(&population, round)).collect()
    }

    fn count(cohorts: &[Vec<usize>], client: usize) -> f64 {
        cohorts.iter().filter(|cohort| cohort.contains(&client)).count() as f64
    }

    #[test]
    fn cohorts_are_uniform_and_follow_the_seed() {
        for selection in [Selection::Uniform {}, Selection::Poisson {}] {
            let drawn = cohorts(selection, 5, 0);
            // The mean is 1000 and the deviation 27.
            assert!((0..20).all(|client| (count(&drawn, client) - 1000.0).abs() < 100.0));
            assert_ne!(drawn, cohorts(selection, 5, 1));
        }
    }

    #[test]
    fn poisson_cohorts_have_a_binomial_size_and_may_be_empty() {
        // 4000 * 0.9^20 = 486, with a deviation of 21.
        let empty = cohorts(Selection::Poisson {}, 2, 0).iter().filter(|cohort| cohort.is_empty()).count();
        assert!((420..550).contains(&empty), "{empty}");
    }

    #[test]
    fn clients_come_in_proportion_to_their_size_or_in_turn() {
        let (drawn, expected) = (cohorts(Selection::BySize {}, 1, 0), |client| 4000.0 * (client + 1) as f64 / 210.0);
        assert!((0..20).all(|client| (count(&drawn, client) - expected(client)).abs() < 4.0 * expected(client).sqrt()));
        assert_eq!(cohorts(Selection::InTurn {}, 3, 0)[5..8], [[15, 16, 17], [0, 18, 19], [1, 2, 3]]);
    }
}
