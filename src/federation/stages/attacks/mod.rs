//! Byzantine clients: who they are, and what they send.

mod alone;
mod colluding;
mod krum;

use anyhow::{Result, ensure};
use rand::seq::index;
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use crate::compute::Purpose;
use crate::federation::Population;
use crate::settings::{Amount, Choice, Registry};

/// What Byzantine clients do. It gets `clients` and `fixed` as settings, like the built-in ones.
pub trait Attack {
    /// What the attackers see and change.
    fn reach(&self) -> Reach;

    /// Overwrites the rows of `uplinks`, `[clients, values]`, at the places of the `attackers`, which hold what those
    /// clients would honestly have sent.
    fn forge(&self, uplinks: &Tensor, attackers: &[usize], random: &mut ChaCha8Rng);
}

/// What an attacker sees and changes.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// It trains on wrong labels, and forges nothing.
    Labels,
    /// It forges on its worker, given its own uplink alone.
    Own,
    /// They forge together on rank 0's CPU, given the whole cohort's uplinks.
    Cohort,
}

/// The attacks that an experiment may name.
pub fn registry() -> Registry<dyn Attack> {
    Registry::<dyn Attack>::empty()
        .with("alie", |attack: colluding::Alie| Box::new(attack))
        .with("gaussian", |attack: alone::Gaussian| Box::new(attack))
        .with("inner_product", |attack: colluding::InnerProduct| Box::new(attack))
        .with("krum", |attack: krum::Krum| Box::new(attack))
        .with("label_flip", |attack: alone::LabelFlip| Box::new(attack))
        .with("sign", |attack: alone::Sign| Box::new(attack))
        .with("trim", |attack: colluding::Trim| Box::new(attack))
}

/// The settings that every attack takes.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Common {
    /// How many attack.
    clients: Amount,
    /// Whether they are always the same clients of the population, and not drawn anew from each cohort.
    fixed: bool,
}

impl Default for Common {
    fn default() -> Self {
        Self { clients: Amount::Count(1), fixed: false }
    }
}

/// An attack, as an experiment sets it up.
pub struct Adversary {
    pub attack: Box<dyn Attack>,
    common: Common,
}

impl Adversary {
    pub fn new(choice: &mut Choice, kinds: &Registry<dyn Attack>) -> Result<Self> {
        kinds.build_with(choice, &["clients", "fixed"]).map(|(attack, common)| Self { attack, common })
    }

    /// Whether what an attacker sends owes nothing to who else is in the cohort.
    pub fn ignores_others(&self) -> bool {
        self.common.fixed && self.attack.reach() != Reach::Cohort
    }

    /// How many a cohort has, or has on average, rounded up.
    pub fn expected(&self, population: &Population) -> Result<usize> {
        let (count, among) = self.count(population);
        let whose = if self.common.fixed { "the population" } else { "a round" };
        ensure!(
            count < among,
            "`attack.clients` is {count}, and {whose} has {among} clients, which leaves none honest"
        );
        Ok((count * population.clients.per_round).div_ceil(among))
    }

    /// The clients that attack in this round, if they are in its cohort. In ascending order.
    pub fn attackers(&self, population: &Population, round: usize, cohort: &[usize]) -> Vec<usize> {
        let (count, among) = self.count(population);
        let random = &mut population.seed.stream(Purpose::Attackers, [if self.common.fixed { 0 } else { round }, 0]);
        let mut attackers: Vec<usize> = match self.common.fixed {
            true => index::sample(random, among, count).into_vec(),
            false => {
                index::sample(random, cohort.len(), count.min(cohort.len())).iter().map(|place| cohort[place]).collect()
            }
        };
        attackers.sort_unstable();
        attackers
    }

    fn count(&self, population: &Population) -> (usize, usize) {
        let among = if self.common.fixed { population.count() } else { population.clients.per_round };
        (self.common.clients.of(among), among)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tch::Kind;

    use super::super::aggregators::{distances, ranking};
    use super::*;
    use crate::compute::{Seed, download};

    fn forged(choice: Value, uplinks: &Tensor, attackers: &[usize]) -> Tensor {
        let (attack, forged) =
            (registry().build(&mut serde_json::from_value(choice).unwrap()).unwrap(), uplinks.copy());
        attack.forge(&forged, attackers, &mut Seed(0).stream(Purpose::Forgery, [0, 0]));
        assert!(
            (0..uplinks.size()[0])
                .all(|row| attackers.contains(&(row as usize)) || forged.get(row).equal(&uplinks.get(row)))
        );
        forged
    }

    /// The last three have the means 3, -2 and 0, and the deviations 2, 1 and 4.
    fn uplinks() -> Tensor {
        Tensor::from_slice2(&[[2_f32, -2.0, 1.0], [1.0, -1.0, -4.0], [3.0, -2.0, 0.0], [5.0, -3.0, 4.0]])
    }

    #[test]
    fn forgeries_are_those_worked_by_hand() {
        // By default z is the normal quantile of (4 - 2) / 4.
        for (choice, expected) in [
            (json!("sign"), [-2.0, 2.0, -1.0]),
            (json!({"kind": "inner_product", "epsilon": 2}), [-6.0, 4.0, 0.0]),
            (json!({"kind": "alie", "z": 1.5}), [0.0, -3.5, -6.0]),
            (json!("alie"), [3.0, -2.0, 0.0]),
        ] {
            assert_eq!(download::<f32>(&forged(choice, &uplinks(), &[0]).get(0)), expected);
        }
    }

    #[test]
    fn gaussian_values_have_the_deviation() {
        let forged = forged(json!("gaussian"), &Tensor::ones([3, 100_000], tch::kind::FLOAT_CPU), &[0, 2]);
        let mean = |values: Tensor| values.mean(Kind::Double).double_value(&[]);
        assert!(
            (mean(forged.get(0).square()).sqrt() - 200.0).abs() < 2.0
                && mean(forged.get(0) * forged.get(2)).abs() < 500.0
        );
    }

    #[test]
    fn trim_lies_just_past_the_extreme_that_is_against_the_consensus() {
        let forged = forged(json!("trim"), &uplinks().repeat([1, 1000]), &[0]).get(0).view([-1, 3]);
        let ends = Tensor::stack(&[forged.amin([0], false), forged.amax([0], false)], 0);
        assert!(
            ends.allclose(&Tensor::from_slice2(&[[0.5_f32, -1.0, -8.0], [1.0, -0.5, -4.0]]), 0.01, 0.0, false),
            "{ends}"
        );
    }

    #[test]
    fn krum_picks_the_forgery_against_its_own_clean_pick() {
        tch::manual_seed(0);
        let clean = Tensor::randn([10, 500], tch::kind::FLOAT_CPU) * 0.05 + 0.01;
        let (forged, pick) =
            (forged(json!("krum"), &clean, &[3, 7]), clean.get(ranking(&distances(&clean), 2)[0] as i64));
        assert!([3, 7].contains(&ranking(&distances(&forged), 2)[0]));
        // The honest are 0.07 apart in each coordinate, and a step of 0.0625 is the first to come close enough.
        assert!(forged.get(3).equal(&(pick.sign() * -0.0625)) || forged.get(3).equal(&(pick.sign() * -0.03125)));
        assert!((1e-6..0.01).contains(&forged.get(3).dist(&forged.get(7)).double_value(&[])));
    }
}
