//! Dealing the training examples among clients.

use std::collections::{BTreeMap, BinaryHeap};
use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use rand::seq::SliceRandom;
use rand::{Rng, RngExt};
use rand_distr::{Gamma, Open01};
use serde::{Deserialize, Serialize};

use crate::compute::{Purpose, Seed};
use crate::settings::Positive;

/// The `partition` choice. Every example goes to exactly one client, and every client gets at least one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Partition {
    /// Shuffled, and cut into parts whose sizes differ by at most one.
    Iid {
        #[serde(default = "usual_clients")]
        clients: NonZeroUsize,
    },
    /// Each class is cut among the clients in proportions drawn from Dirichlet(alpha, ..., alpha).
    Dirichlet {
        #[serde(default = "usual_clients")]
        clients: NonZeroUsize,
        #[serde(default = "usual_alpha")]
        alpha: Positive,
    },
}

fn usual_clients() -> NonZeroUsize {
    NonZeroUsize::new(10).expect("ten is not zero")
}

fn usual_alpha() -> Positive {
    Positive(0.5)
}

impl Default for Partition {
    fn default() -> Self {
        Self::Iid { clients: usual_clients() }
    }
}

impl Partition {
    /// Each client's example numbers. `classes` has one class for each example, where the task has such a thing.
    pub fn deal(&self, examples: usize, classes: Option<&[u32]>, seed: Seed) -> Result<Vec<Vec<u32>>> {
        let (Self::Iid { clients } | Self::Dirichlet { clients, .. }) = self;
        let clients = clients.get();
        ensure!(
            clients <= examples,
            "`partition.clients` is {clients}, but there are only {examples} training examples"
        );
        let mut random = seed.stream(Purpose::Partition, [0, 0]);
        let mut order: Vec<u32> = (0..examples as u32).collect();
        order.shuffle(&mut random);
        match self {
            Self::Iid { .. } => {
                let bound = |client: usize| client * examples / clients;
                Ok((0..clients).map(|client| order[bound(client)..bound(client + 1)].to_vec()).collect())
            }
            Self::Dirichlet { alpha, .. } => {
                let classes = classes.context("`partition`: dirichlet needs one class for each example; use iid")?;
                Ok(by_class(&order, classes, clients, alpha.0, &mut random))
            }
        }
    }
}

fn by_class(order: &[u32], classes: &[u32], clients: usize, alpha: f64, random: &mut impl Rng) -> Vec<Vec<u32>> {
    let mut members: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
    for &example in order {
        members.entry(classes[example as usize]).or_default().push(example);
    }
    let mut parts = vec![Vec::new(); clients];
    for members in members.values() {
        // Rounding from a random offset favours no client, however small the class.
        let (mut reached, mut start) = (random.random::<f64>(), 0);
        for (client, share) in dirichlet(clients, alpha, random).into_iter().enumerate() {
            reached += share * members.len() as f64;
            let end = if client + 1 == clients { members.len() } else { (reached as usize).min(members.len()) };
            parts[client].extend(&members[start..end]);
            start = end;
        }
    }
    feed_the_empty(&mut parts);
    parts
}

/// Drawn through logarithms, as Gamma(a) = Gamma(a + 1) U^(1/a), since a small alpha's draws all underflow to zero.
fn dirichlet(count: usize, alpha: f64, random: &mut impl Rng) -> Vec<f64> {
    let alpha = alpha.clamp(1e-100, 1e100);
    let gamma = Gamma::new(alpha + 1.0, 1.0).expect("the shape is positive");
    let mut draw = || random.sample::<f64, _>(gamma).ln() + random.sample::<f64, _>(Open01).ln() / alpha;
    let logs: Vec<f64> = (0..count).map(|_| draw()).collect();
    let largest = logs.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = logs.iter().map(|log| (log - largest).exp()).sum();
    logs.iter().map(|log| (log - largest).exp() / total).collect()
}

/// Gives each empty client one example from the largest. Drawing again instead might never end.
fn feed_the_empty(parts: &mut [Vec<u32>]) {
    let mut largest: BinaryHeap<(usize, usize)> = parts.iter().map(Vec::len).zip(0..).collect();
    let empty: Vec<usize> = (0..parts.len()).filter(|&client| parts[client].is_empty()).collect();
    for &client in &empty {
        let (size, donor) = largest.pop().expect("there is a client");
        let example = parts[donor].pop().expect("there are at least as many examples as clients");
        parts[client].push(example);
        largest.push((size - 1, donor));
    }
    if !empty.is_empty() {
        log::warn!("partition: clients that drew no examples, and got one each from the largest: {}", empty.len());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn skewed(clients: usize, alpha: f64) -> Partition {
        Partition::Dirichlet { clients: clients.try_into().unwrap(), alpha: Positive(alpha) }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]
        #[test]
        fn no_example_is_lost_or_repeated_and_no_client_is_empty(
            clients in 1..40usize, extra in 0..200usize, exponent in -300..300i32, small in -4..4i32, seed: u64,
        ) {
            let classes: Vec<u32> = (0..(clients + extra) as u32).map(|example| example % 7).collect();
            let iid = Partition::Iid { clients: clients.try_into().unwrap() };
            for partition in [iid, skewed(clients, 10f64.powi(exponent)), skewed(clients, 10f64.powi(small))] {
                let parts = partition.deal(classes.len(), Some(&classes), Seed(seed)).unwrap();
                prop_assert!(parts.len() == clients && parts.iter().all(|part| !part.is_empty()));
                let mut all = parts.concat();
                all.sort_unstable();
                prop_assert_eq!(all, (0..classes.len() as u32).collect::<Vec<_>>());
            }
        }
    }

    #[test]
    fn shares_have_the_dirichlets_second_moment() {
        // The expected sum of squared shares is (alpha + 1) / (n alpha + 1).
        for alpha in [0.01, 0.5, 100.0] {
            let mut random = Seed(0).stream(Purpose::Partition, [0, 0]);
            let squares: f64 =
                (0..4000).flat_map(|_| dirichlet(10, alpha, &mut random)).map(|share| share * share).sum();
            let expected = (alpha + 1.0) / (10.0 * alpha + 1.0);
            assert!((squares / 4000.0 / expected - 1.0).abs() < 0.02, "{alpha}");
        }
    }
}
