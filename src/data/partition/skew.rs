//! The random partitions. `members` are the examples of each class, in a random order.

use std::collections::BinaryHeap;

use anyhow::{Result, ensure};
use rand::seq::SliceRandom;
use rand::{Rng, RngExt};
use rand_distr::weighted::WeightedIndex;
use rand_distr::{Gamma, Open01};

type Parts = Vec<Vec<u32>>;

/// Into parts whose sizes differ by at most one.
pub fn cut(examples: &[u32], parts: usize) -> impl Iterator<Item = &[u32]> {
    let bound = move |part: usize| part * examples.len() / parts;
    (0..parts).map(move |part| &examples[bound(part)..bound(part + 1)])
}

pub fn by_class(members: &[impl AsRef<[u32]>], clients: usize, alpha: f64, random: &mut impl Rng) -> Parts {
    let mut parts = vec![Vec::new(); clients];
    for members in members.iter().map(AsRef::as_ref) {
        // Rounding from a random offset favours no client, however small the class.
        let (mut reached, mut start) = (random.random::<f64>(), 0);
        let logs: Vec<f64> = (0..clients).map(|_| log_gamma(alpha, random)).collect();
        for (client, share) in shares(&logs).into_iter().enumerate() {
            reached += share * members.len() as f64;
            let end = if client + 1 == clients { members.len() } else { (reached as usize).min(members.len()) };
            parts[client].extend(&members[start..end]);
            start = end;
        }
    }
    parts
}

/// Hsu et al. (2019, arXiv:1909.06335). When a class runs out, a client's other shares grow in proportion.
pub fn by_client(mut members: Parts, clients: usize, alpha: f64, random: &mut impl Rng) -> Parts {
    let examples: usize = members.iter().map(Vec::len).sum();
    let mut alphas: Vec<f64> = members.iter().map(|members| alpha * (members.len() as f64 / examples as f64)).collect();
    let draw = |client: usize| {
        let (mut part, size) = (Vec::new(), (client + 1) * examples / clients - client * examples / clients);
        let mut logs: Vec<f64> = alphas.iter().map(|&alpha| log_gamma(alpha, random)).collect();
        while part.len() < size {
            let mix = WeightedIndex::new(shares(&logs)).expect("a class is left");
            while part.len() < size {
                let class = random.sample(&mix);
                part.extend(members[class].pop());
                if members[class].is_empty() {
                    drop((members.swap_remove(class), alphas.swap_remove(class), logs.swap_remove(class)));
                    break;
                }
            }
        }
        part
    };
    (0..clients).map(draw).collect()
}

/// McMahan et al. (2017, arXiv:1602.05629).
pub fn shards(members: &Parts, clients: usize, each: usize, random: &mut impl Rng) -> Result<Parts> {
    let sorted = members.concat();
    let (count, examples) = (clients.saturating_mul(each), sorted.len());
    ensure!(
        count <= examples,
        "{clients} clients need {count} shards, but there are only {examples} training examples"
    );
    let mut shards: Vec<&[u32]> = cut(&sorted, count).collect();
    shards.shuffle(random);
    Ok(shards.chunks(each).map(<[&[u32]]>::concat).collect())
}

/// Classes are dealt like cards, so that each has as many holders as any other, or one fewer.
pub fn few_classes(members: &Parts, clients: usize, each: usize, random: &mut impl Rng) -> Result<Parts> {
    let classes = members.len();
    ensure!(each <= classes, "`classes` is {each}, but the data has only {classes}");
    ensure!(
        clients * each >= classes,
        "{clients} clients with {each} classes each cannot hold all {classes}; raise either"
    );
    let (mut holders, mut deck) = (vec![Vec::new(); classes], Vec::new());
    for client in (0..clients).flat_map(|client| std::iter::repeat_n(client, each)) {
        if deck.is_empty() {
            deck.extend(0..classes);
            deck.shuffle(random);
            // What this client holds already goes to the bottom.
            deck.sort_by_key(|&class| holders[class].last() != Some(&client));
        }
        holders[deck.pop().expect("the deck was filled")].push(client);
    }
    let mut parts = vec![Vec::new(); clients];
    for (members, holders) in members.iter().zip(&holders) {
        cut(members, holders.len()).zip(holders).for_each(|(part, &client)| parts[client].extend(part));
    }
    Ok(parts)
}

/// Gives each empty client one example from the largest. Drawing again instead might never end.
pub fn feed_the_empty(parts: &mut [Vec<u32>]) {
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

/// The logarithm of a draw, as Gamma(a) = Gamma(a + 1) U^(1/a), since a small alpha's draws all underflow to zero.
fn log_gamma(alpha: f64, random: &mut impl Rng) -> f64 {
    let alpha = alpha.clamp(1e-100, 1e100);
    let gamma = Gamma::new(alpha + 1.0, 1.0).expect("the shape is positive");
    random.sample::<f64, _>(gamma).ln() + random.sample::<f64, _>(Open01).ln() / alpha
}

/// Draws from Gamma distributions, scaled to sum to one, are a draw from the Dirichlet.
fn shares(logs: &[f64]) -> Vec<f64> {
    let largest = logs.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = logs.iter().map(|log| (log - largest).exp()).sum();
    logs.iter().map(|log| (log - largest).exp() / total).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compute::{Purpose, Seed};

    #[test]
    fn shares_have_the_dirichlets_second_moment() {
        // The expected sum of squared shares is (alpha + 1) / (n alpha + 1).
        for alpha in [0.01, 0.5, 100.0] {
            let mut random = Seed(0).stream(Purpose::Partition, [0, 0]);
            let draws = (0..4000).flat_map(|_| shares(&[(); 10].map(|()| log_gamma(alpha, &mut random))));
            let (squares, expected) =
                (draws.map(|share| share * share).sum::<f64>(), (alpha + 1.0) / (10.0 * alpha + 1.0));
            assert!((squares / 4000.0 / expected - 1.0).abs() < 0.02, "{alpha}");
        }
    }
}
