//! Dealing the training examples among clients.

mod groups;
mod saved;
mod skew;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rand::seq::SliceRandom;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::groups::Groups;
use super::settings::{DataSettings, Name};
use super::splits::Provenance;
use crate::compute::{Purpose, Seed};
use crate::settings::Positive;

/// A skewed partition draws a number for each client and class.
const MOST_PAIRS: usize = 200_000_000;

/// The `partition` choice. Where a kind speaks of classes, they are the task's, or the values of `column`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Partition {
    /// Shuffled, and cut into parts whose sizes differ by at most one.
    Iid {
        /// How many there are.
        #[serde(default = "usual_clients")]
        clients: NonZeroUsize,
    },
    /// Each class is cut among the clients in proportions drawn from Dirichlet(alpha, ..., alpha).
    #[serde(alias = "dirichlet_by_class")]
    Dirichlet {
        /// How many there are.
        #[serde(default = "usual_clients")]
        clients: NonZeroUsize,
        /// The smaller, the more skewed.
        #[serde(default = "usual_alpha")]
        alpha: Positive,
        /// The column whose values count.
        column: Option<Name>,
    },
    /// Clients of equal size, each with a mix of classes drawn from Dirichlet(alpha times the classes' frequencies).
    DirichletByClient {
        /// How many there are.
        #[serde(default = "usual_clients")]
        clients: NonZeroUsize,
        /// The smaller, the more skewed.
        #[serde(default = "usual_alpha")]
        alpha: Positive,
        /// The column whose values count.
        column: Option<Name>,
    },
    /// Random contents, in sizes drawn from Dirichlet(alpha, ..., alpha).
    Quantity {
        /// How many there are.
        #[serde(default = "usual_clients")]
        clients: NonZeroUsize,
        /// The smaller, the more skewed.
        #[serde(default = "usual_alpha")]
        alpha: Positive,
    },
    /// Sorted by class and cut into equal shards, of which each client gets this many.
    Shards {
        /// How many there are.
        #[serde(default = "usual_clients")]
        clients: NonZeroUsize,
        /// For each client.
        #[serde(default = "two")]
        shards: NonZeroUsize,
        /// The column whose values count.
        column: Option<Name>,
    },
    /// Each client has this many classes, and each class is cut evenly among the clients that have it.
    Classes {
        /// How many there are.
        #[serde(default = "usual_clients")]
        clients: NonZeroUsize,
        /// For each client.
        #[serde(default = "two")]
        classes: NonZeroUsize,
        /// The column whose values count.
        column: Option<Name>,
    },
    /// A client for each value of the column or, without one, for each file of a folder.
    Natural {
        /// The column that names the clients.
        column: Option<Name>,
        /// If given, it is checked against the data.
        clients: Option<NonZeroUsize>,
    },
    /// One of those in FedNLP's file of partitions, which also decides the test examples.
    Fednlp {
        /// The HDF5 file.
        file: PathBuf,
        /// The partition's name in it.
        method: String,
        /// If given, it is checked against the data.
        clients: Option<NonZeroUsize>,
    },
    /// As a run's `partition.json` has it.
    Saved {
        /// The JSON file.
        file: PathBuf,
        /// If given, it is checked against the data.
        clients: Option<NonZeroUsize>,
    },
}

fn usual_clients() -> NonZeroUsize {
    NonZeroUsize::new(10).expect("ten is not zero")
}

fn two() -> NonZeroUsize {
    NonZeroUsize::new(2).expect("two is not zero")
}

fn usual_alpha() -> Positive {
    Positive(0.5)
}

/// Who holds what. No example is held twice, and every client holds at least one.
pub struct Holdings {
    /// Each client's example numbers.
    pub examples: Vec<Vec<u32>>,
    pub names: Vec<String>,
}

impl Partition {
    /// The data's own clients, if it has them.
    pub fn usual_for(data: &Provenance) -> Self {
        if data.table.about.has_clients {
            Self::Natural { column: None, clients: None }
        } else {
            Self::Iid { clients: usual_clients() }
        }
    }

    pub fn file(&mut self) -> Option<&mut PathBuf> {
        if let Self::Saved { file, .. } | Self::Fednlp { file, .. } = self { Some(file) } else { None }
    }

    /// Tells the data's settings what the partition decides of them.
    pub fn inform(&self, data: &mut DataSettings) {
        match self {
            Self::Natural { column, .. } => data.partition_column.clone_from(column),
            Self::Fednlp { file, method, .. } => data.fednlp_partition = Some((file.clone(), method.clone())),
            _ => {}
        }
    }

    /// `classes` has one class for each example, where the task has such a thing.
    pub fn deal(&self, data: &Provenance, classes: Option<&[u32]>, seed: Seed) -> Result<Holdings> {
        self.deal_unnamed(data, classes, seed).context("`partition`")
    }

    fn deal_unnamed(&self, data: &Provenance, classes: Option<&[u32]>, seed: Seed) -> Result<Holdings> {
        let random = &mut seed.stream(Purpose::Partition, [0, 0]);
        let mut order: Vec<u32> = (0..data.origins.len() as u32).collect();
        order.shuffle(random);
        let count = |clients: &NonZeroUsize| {
            let examples = order.len();
            ensure!(
                clients.get() <= examples,
                "`clients` is {clients}, but there are only {examples} training examples"
            );
            Ok(clients.get())
        };
        let members = |column: &Option<Name>, clients: &NonZeroUsize| {
            let members = Groups::to_skew_by(column.as_ref(), classes, data)?.members(&order);
            let (clients, classes) = (count(clients)?, members.len());
            ensure!(
                clients * classes <= MOST_PAIRS,
                "{clients} clients times {classes} classes is over the limit of {MOST_PAIRS}"
            );
            Ok(members)
        };
        let mut examples = match self {
            Self::Iid { clients } => skew::cut(&order, count(clients)?).map(<[u32]>::to_vec).collect(),
            Self::Dirichlet { clients, alpha, column } => {
                skew::by_class(&members(column, clients)?, clients.get(), alpha.0, random)
            }
            Self::DirichletByClient { clients, alpha, column } => {
                skew::by_client(members(column, clients)?, clients.get(), alpha.0, random)
            }
            Self::Quantity { clients, alpha } => skew::by_class(&[&order], count(clients)?, alpha.0, random),
            Self::Shards { clients, shards, column } => {
                skew::shards(&members(column, clients)?, clients.get(), shards.get(), random)?
            }
            Self::Classes { clients, classes, column } => {
                skew::few_classes(&members(column, clients)?, clients.get(), classes.get(), random)?
            }
            Self::Natural { column, clients } => {
                return Groups::natural(column.as_ref(), data)?.holdings().numbering(*clients);
            }
            Self::Fednlp { clients, .. } => {
                ensure!(data.table.about.has_clients, "fednlp is for FedNLP's HDF5 data files");
                return Groups::natural(None, data)?.holdings().numbering(*clients);
            }
            Self::Saved { file, clients } => return Holdings::read(file, data)?.numbering(*clients),
        };
        skew::feed_the_empty(&mut examples);
        Ok(Holdings { names: (0..examples.len()).map(|client| client.to_string()).collect(), examples })
    }
}

impl Holdings {
    /// Where the data decides how many clients there are, a stated number is only a check.
    fn numbering(self, stated: Option<NonZeroUsize>) -> Result<Self> {
        let found = self.examples.len();
        match stated.filter(|stated| stated.get() != found) {
            Some(stated) => anyhow::bail!("`clients` is {stated}, but the data has {found}; leave `clients` out"),
            None => Ok(self),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;
    use crate::data::Origin;

    fn deal(partition: Value, classes: &[u32], seed: u64) -> Result<Vec<Vec<u32>>> {
        let origins = (0..classes.len()).map(|row| Origin { row, part: None }).collect();
        let data = Provenance { rows: classes.len(), table: Default::default(), origins };
        Ok(serde_json::from_value::<Partition>(partition)?.deal(&data, Some(classes), Seed(seed))?.examples)
    }

    /// Each client's classes, when 6,000 examples of 10 classes are dealt.
    fn classes_held(partition: Value) -> Vec<Vec<u32>> {
        let parts = deal(partition, &Vec::from_iter((0..6000).map(|example| example % 10)), 0).unwrap();
        parts.iter().map(|part| part.iter().map(|example| example % 10).collect()).collect()
    }

    fn distinct(classes: &[u32]) -> usize {
        BTreeSet::from_iter(classes).len()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]
        #[test]
        fn no_example_is_lost_or_repeated_and_no_client_is_empty(
            clients in 1..40usize, extra in 0..200usize, exponent in -300..300i32, small in -4..4i32, each in 1..9usize, seed: u64,
        ) {
            let classes: Vec<u32> = (0..(clients + extra) as u32).map(|example| example * example % 13).collect();
            let (kinds, present) = (["dirichlet", "dirichlet_by_client", "quantity"], distinct(&classes));
            let drawn = kinds.iter().flat_map(|kind| {
                [exponent, small].map(|power| (json!({*kind: {"clients": clients, "alpha": 10f64.powi(power)}}), true))
            });
            for (partition, is_possible) in drawn.chain([
                (json!({"iid": {"clients": clients}}), true),
                (json!({"shards": {"clients": clients, "shards": each}}), clients * each <= classes.len()),
                (json!({"classes": {"clients": clients, "classes": each}}), (each..=clients * each).contains(&present)),
            ]) {
                let dealt = deal(partition, &classes, seed);
                prop_assert_eq!(dealt.is_ok(), is_possible);
                let Ok(parts) = dealt else { continue };
                prop_assert!(parts.len() == clients && parts.iter().all(|part| !part.is_empty()));
                let mut all = parts.concat();
                all.sort_unstable();
                prop_assert_eq!(all, (0..classes.len() as u32).collect::<Vec<_>>());
            }
        }
    }

    #[test]
    fn shards_and_chosen_classes_bound_what_a_client_sees() {
        let held = classes_held(json!({"shards": {"clients": 30, "shards": 2}}));
        assert!(held.iter().all(|classes| classes.len() == 200 && distinct(classes) <= 2));
        let held = classes_held(json!({"classes": {"clients": 20, "classes": 3}}));
        assert!(held.iter().all(|classes| classes.len() == 300 && distinct(classes) == 3));
    }

    #[test]
    fn a_mix_drawn_by_client_has_the_dirichlets_second_moment() {
        // The expected sum of squared shares is (alpha / 10 + 1) / (alpha + 1). Sampling 60 adds a 60th of the rest.
        let held = classes_held(json!({"dirichlet_by_client": {"clients": 100, "alpha": 2}}));
        assert!(held.iter().all(|classes| classes.len() == 60));
        let count = |classes: &Vec<u32>, class| classes.iter().filter(|&&own| own == class).count() as f64;
        let squares = |classes| (0..10).map(|class| (count(classes, class) / 60.0).powi(2)).sum::<f64>();
        // The last clients take what is left.
        assert!((held[..70].iter().map(squares).sum::<f64>() / 70.0 - 0.41).abs() < 0.05);
    }

    #[test]
    fn quantity_skew_varies_sizes_and_not_contents() {
        let mut held = classes_held(json!({"quantity": {"clients": 10, "alpha": 0.5}}));
        held.sort_by_key(Vec::len);
        assert!(held[9].len() > 10 * held[0].len() && held[5..].iter().all(|classes| distinct(classes) == 10));
    }
}
