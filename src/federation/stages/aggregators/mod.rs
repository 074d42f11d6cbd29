//! One file for each rule that makes one vector of many.

mod geometric_median;
mod krum;
mod sorted;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

pub(super) use self::krum::ranking;
use crate::compute::{download, product, rows_of, squared_distances};
use crate::settings::{Choice, Registry};

/// A rule that makes one update of a round's. It gets `attackers` and `mixing` as settings, like the built-in ones.
pub trait Aggregator {
    /// `uplinks` is `[clients, values]`, finite and on the CPU. Up to `attackers` of its rows may be anything.
    fn combine(&self, uplinks: &Tensor, attackers: usize) -> Tensor;

    /// The fewest uplinks among which it withstands this many attackers.
    fn least_cohort(&self, attackers: usize) -> usize {
        2 * attackers + 1
    }
}

/// The aggregators that an experiment may name.
pub fn registry() -> Registry<dyn Aggregator> {
    Registry::<dyn Aggregator>::empty()
        .with("geometric_median", |rule: geometric_median::GeometricMedian| Box::new(rule))
        .with("krum", |rule: krum::Krum| Box::new(rule))
        .with(MEAN, |rule: Mean| Box::new(rule))
        .with("median", |rule: sorted::Median| Box::new(rule))
        .with("multi_krum", |rule: krum::MultiKrum| Box::new(rule))
        .with("trimmed_mean", |rule: sorted::TrimmedMean| Box::new(rule))
}

pub const MEAN: &str = "mean";

/// The mean.
// It is only called after mixing. Without that, the round keeps a running sum.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Mean {}

impl Aggregator for Mean {
    fn combine(&self, uplinks: &Tensor, _: usize) -> Tensor {
        uplinks.mean_dim(0, false, None)
    }
}

/// The settings that every aggregator takes.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Common {
    /// How many to withstand.
    attackers: Option<u32>,
    /// First replace each uplink with the mean of its nearest (Allouah et al., 2023, arXiv:2302.01772).
    mixing: Option<bool>,
}

/// A robust rule, as an experiment sets it up.
pub struct Defence {
    rule: Box<dyn Aggregator>,
    common: Common,
}

impl Defence {
    /// `None` for the plain mean.
    pub fn new(choice: &mut Choice, kinds: &Registry<dyn Aggregator>) -> Result<Option<Self>> {
        let (rule, common): (_, Common) = kinds.build_with(choice, &["attackers", "mixing"])?;
        Ok((choice.kind != MEAN || common.mixing == Some(true)).then_some(Self { rule, common }))
    }

    /// `expected` is the number of attackers to withstand, unless the settings give one.
    pub fn fit(&mut self, expected: usize, cohort: usize) -> Result<()> {
        let attackers = *self.common.attackers.get_or_insert(expected as u32);
        let least = self.least_cohort();
        ensure!(
            cohort >= least,
            "it needs {least} clients a round to withstand {attackers} attackers, and `clients_per_round` is {cohort}; raise that, or lower `aggregator.attackers`"
        );
        Ok(())
    }

    pub fn least_cohort(&self) -> usize {
        self.rule.least_cohort(self.attackers())
    }

    /// The aggregate, and the places of the uplinks that were discarded for not being finite.
    pub fn aggregate(&self, uplinks: &Tensor) -> Result<(Tensor, Vec<usize>)> {
        let sums: Vec<f32> = download(&uplinks.sum_dim_intlist(1, false, None));
        let (sound, discarded): (Vec<usize>, Vec<usize>) = (0..sums.len()).partition(|&place| sums[place].is_finite());
        sound.first().context("no client's update is finite")?;
        let mut uplinks = uplinks.shallow_clone();
        if !discarded.is_empty() {
            uplinks = uplinks.index_select(0, &indices(&sound));
        }
        // Each that was discarded is one attacker fewer.
        let attackers = self.attackers().saturating_sub(discarded.len());
        if self.common.mixing == Some(true) {
            uplinks = mixed(&uplinks, sound.len() - attackers);
        }
        Ok((self.rule.combine(&uplinks, attackers), discarded))
    }

    /// As [`Self::aggregate`], for each of this many equal parts of the uplinks on its own.
    pub fn aggregate_each(&self, uplinks: &Tensor, parts: usize) -> Result<(Tensor, Vec<usize>)> {
        let of_part = |part: &Tensor| self.aggregate(&part.contiguous());
        let (aggregates, discarded): (Vec<Tensor>, Vec<Vec<usize>>) =
            uplinks.chunk(parts as i64, 1).iter().map(of_part).collect::<Result<_>>()?;
        Ok((Tensor::cat(&aggregates, 0), Vec::from_iter(BTreeSet::from_iter(discarded.concat()))))
    }

    fn attackers(&self) -> usize {
        self.common.attackers.expect("the defence was fitted") as usize
    }
}

/// Each row becomes the mean of the `nearest` rows, itself among them.
fn mixed(uplinks: &Tensor, nearest: usize) -> Tensor {
    let (distances, count) = (distances(uplinks), uplinks.size()[0]);
    let mut weights = Tensor::zeros([count, count], (Kind::Float, uplinks.device()));
    let neighbours: Vec<usize> = distances.iter().flat_map(|own| ascending(own).into_iter().take(nearest)).collect();
    drop(weights.scatter_value_(1, &indices(&neighbours).view([count, -1]), 1.0 / nearest as f64));
    product(&weights.unsqueeze(0), &uplinks.unsqueeze(0)).get(0)
}

/// The squared distance between each two rows.
pub fn distances(uplinks: &Tensor) -> Vec<Vec<f64>> {
    let rows = rows_of(uplinks);
    let places = || (0..rows.len()).flat_map(|row| (0..row).map(move |other| (row, other)));
    let mut matrix = vec![vec![0.0; rows.len()]; rows.len()];
    for ((row, other), distance) in
        places().zip(squared_distances(&Vec::from_iter(places().map(|(a, b)| [rows[a], rows[b]]))))
    {
        (matrix[row][other], matrix[other][row]) = (distance, distance);
    }
    matrix
}

/// The squared distance from a vector to each row.
pub fn distances_from(vector: &Tensor, uplinks: &Tensor) -> Vec<f64> {
    let vector = crate::compute::host_slice(vector);
    squared_distances(&Vec::from_iter(rows_of(uplinks).into_iter().map(|row| [vector, row])))
}

/// The places of the values, from the least. Of equal ones, the first comes first.
fn ascending(values: &[f64]) -> Vec<usize> {
    let mut places: Vec<usize> = (0..values.len()).collect();
    places.sort_by(|&a, &b| values[a].total_cmp(&values[b]));
    places
}

pub(super) fn indices(places: &[usize]) -> Tensor {
    Tensor::from_slice(&Vec::from_iter(places.iter().map(|&place| place as i64)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn aggregate(choice: Value, rows: &[[f32; 2]]) -> Result<(Vec<f32>, Vec<usize>)> {
        let mut defence = Defence::new(&mut serde_json::from_value(choice)?, &registry())?.unwrap();
        defence.fit(1, rows.len())?;
        defence.aggregate(&Tensor::from_slice2(rows)).map(|(aggregate, discarded)| (download(&aggregate), discarded))
    }

    const ROWS: [[f32; 2]; 6] = [[0.0, 3.0], [1.0, 0.0], [2.0, 1.0], [4.0, 1.0], [3.0, 5.0], [90.0, -60.0]];

    #[test]
    fn each_rule_gives_what_was_worked_by_hand() {
        // Over three neighbours, Krum's scores are 31, 22, 14, 31, 47 and far more.
        for (choice, expected) in [
            (json!("median"), [2.5, 1.0]),
            (json!({"kind": "median", "lower": true}), [2.0, 1.0]),
            (json!("trimmed_mean"), [2.5, 1.25]),
            (json!({"kind": "trimmed_mean", "attackers": 2}), [2.5, 1.0]),
            (json!("krum"), [2.0, 1.0]),
            (json!("multi_krum"), [2.0, 2.0]),
            (json!({"kind": "multi_krum", "keep": 3}), [1.0, 4.0 / 3.0]),
            // Five rows become (2, 2), and the last, which leaves out (0, 3), becomes (20, -10.6).
            (json!({"kind": "mean", "mixing": true}), [5.0, -0.1]),
            (json!({"kind": "median", "mixing": true}), [2.0, 2.0]),
        ] {
            let (found, _) = aggregate(choice.clone(), &ROWS).unwrap();
            assert!(
                found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-5),
                "{choice}: {found:?}"
            );
        }
    }

    #[test]
    fn the_geometric_median_of_a_quadrilateral_is_where_its_diagonals_cross() {
        for far in [9.0, 1e6] {
            let (found, _) =
                aggregate(json!("geometric_median"), &[[0.0, 0.0], [3.0, 0.0], [far, far], [0.0, 1.5]]).unwrap();
            assert!(found.iter().all(|value| (value - 1.0).abs() < 0.01), "{found:?}");
        }
    }

    #[test]
    fn every_rule_survives_what_is_not_finite_or_nearly_so() {
        for kind in ["median", "trimmed_mean", "krum", "multi_krum", "geometric_median"] {
            for (mixing, bad) in
                [false, true].into_iter().flat_map(|mixing| [f32::NAN, f32::INFINITY, -3e38].map(|bad| (mixing, bad)))
            {
                let rows = [&[[bad, 1.0], [f32::NEG_INFINITY, f32::NAN]], &ROWS[..5]].concat();
                let (found, discarded) =
                    aggregate(json!({"kind": kind, "mixing": mixing, "attackers": 2}), &rows).unwrap();
                assert!(found.iter().all(|value| (0.0..=5.0).contains(value)), "{kind} {mixing} {bad}: {found:?}");
                assert_eq!(discarded, if bad.is_finite() { vec![1] } else { vec![0, 1] });
            }
            let one_left = [&[[f32::NAN; 2]; 4][..], &[[1.0, 2.0]]].concat();
            assert_eq!(aggregate(json!(kind), &one_left).unwrap().0, [1.0, 2.0]);
        }
    }

    #[test]
    fn a_cohort_too_small_for_the_rule_is_refused() {
        for (choice, least) in [(json!("median"), 3), (json!("krum"), 5), (json!({"kind": "multi_krum", "keep": 5}), 6)]
        {
            assert!(aggregate(choice.clone(), &ROWS[..least]).is_ok());
            assert!(
                aggregate(choice, &ROWS[..least - 1])
                    .unwrap_err()
                    .to_string()
                    .contains(&format!("needs {least} clients"))
            );
        }
    }
}
