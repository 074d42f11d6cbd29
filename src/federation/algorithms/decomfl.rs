//! DeComFL (Li et al., 2024, arXiv:2405.15861): a client measures its loss's slope along random directions, and sends
//! those numbers. Everyone rebuilds the step from them and the directions' seed.

use std::num::{NonZeroU16, NonZeroUsize};

use anyhow::{Result, ensure};
use rand::RngExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use crate::compute::{Changes, Descent, Direction, Inertia, Layout, Point, Purpose, Rule, Shift, Stride};
use crate::federation::{Algorithm, ClientSettings, Group, Population, Replay, State, Trained, Weighting};
use crate::settings::{Fraction, NonNegative, Positive};
use crate::task::Tally;

const VELOCITY: &str = "velocity";
const CURVATURE: &str = "curvature";

/// Training by forward passes alone, in which only seeds and scalars travel.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DeComFl {
    /// Whether a slope is measured from the point itself or from both sides.
    estimator: Estimator,
    /// The directions of each step.
    perturbations: NonZeroU16,
    /// How far a perturbation goes.
    mu: Positive,
    /// Changes of the rate and of the perturbations, in the order of their rounds.
    schedule: Vec<Change>,
    /// Scale the directions by an estimate of the curvature.
    hiso: Option<Hiso>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Estimator {
    Forward,
    Central,
}

/// Each setting holds until a later change gives another.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Change {
    /// The last round before it.
    after: NonZeroUsize,
    /// On the rate that `client` gives.
    lr_factor: Option<NonNegative>,
    /// The directions of each step from then on.
    perturbations: Option<NonZeroU16>,
}

/// HiSo (Li et al., 2025, arXiv:2506.02370): directions are divided by the root of a running mean of squared gradients.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Hiso {
    /// Of that running mean.
    smoothing: Fraction,
    /// Added to each square.
    epsilon: Positive,
    /// Whether each of a round's steps counts towards that mean, and not the last alone.
    every_step: bool,
}

impl Default for DeComFl {
    fn default() -> Self {
        let perturbations = NonZeroU16::new(5).expect("five is not zero");
        Self { estimator: Estimator::Central, perturbations, mu: Positive(1e-3), schedule: Vec::new(), hiso: None }
    }
}

impl Default for Hiso {
    fn default() -> Self {
        Self { smoothing: Fraction(0.95), epsilon: Positive(1e-8), every_step: false }
    }
}

impl Algorithm for DeComFl {
    fn train(&self, group: &mut Group) -> Result<Trained> {
        let (population, round, members) = (&group.population, group.round, group.clients().count());
        let (start, steps) = (self.point(group.downlink, group.layout()), self.steps(round, population));
        // Until their first step, the members have the same model, and go through each perturbation of it together.
        let (mut slopes, mut tallies): (Vec<Vec<f32>>, Vec<Tally>) =
            self.measure(group, &start, 0..members, 0, steps[0].0).into_iter().unzip();
        for member in (0..members).filter(|_| steps.len() > 1) {
            let mut own = start.copy();
            for (number, [(seed, rate), (next_seed, _)]) in (1..).zip(steps.array_windows()) {
                let latest = &slopes[member][(number - 1) * self.perturbations(round)..];
                own.take(
                    &[Stride { seed: *seed, slopes: latest, rate: *rate, renewal: 0.0 }],
                    self.inertia(population),
                );
                let (more, tally) = self.measure(group, &own, member..member + 1, number, *next_seed).remove(0);
                slopes[member].extend(more);
                tallies[member] = [&tallies[member], &tally].into_iter().sum();
            }
        }
        Ok(Trained { changes: Changes::whole(Tensor::from_slice2(&slopes)), tallies, statistics: None })
    }

    fn replay(&self) -> Option<&dyn Replay> {
        Some(self)
    }

    fn fill_in(&self, client: &mut ClientSettings, tunes_all: bool) {
        client.usual_steps(1);
        client.optimizer.get_or_insert(Rule::Sgd {});
        client.lr.get_or_insert(NonNegative(if tunes_all { 5e-6 } else { 1e-4 }));
    }

    fn weighting(&self, _: &Descent) -> Weighting {
        Weighting::Equal
    }

    fn check(&self, population: &Population) -> Result<()> {
        let descent = population.descent();
        ensure!(descent.rule == Rule::Sgd {}, "its steps are SGD's; set `client.optimizer` to sgd");
        ensure!(
            descent.clip_norm.is_none(),
            "no client has a gradient for `client.clip_norm`; `privacy.clip_norm` clips what they send"
        );
        ensure!(
            population.settings.steps.is_some(),
            "all clients take the same steps; set `client.steps` in place of `epochs`"
        );
        ensure!(!descent.nesterov, "its momentum is the plain one; leave `client.nesterov` out");
        ensure!(descent.decays_vectors, "every value decays alike; leave `client.decay_vectors` out");
        ensure!(self.schedule.is_sorted_by(|a, b| a.after < b.after), "the rounds of `schedule` must rise");
        Ok(())
    }
}

impl Replay for DeComFl {
    fn shape(&self, round: usize, population: &Population) -> [usize; 2] {
        [population.settings.steps.map_or(1, usize::from), self.perturbations(round)]
    }

    fn buffers(&self, descent: &Descent) -> Vec<(&'static str, f64)> {
        [(descent.momentum > 0.0).then_some((VELOCITY, 0.0)), self.hiso.map(|_| (CURVATURE, 1.0))]
            .into_iter()
            .flatten()
            .collect()
    }

    fn apply(&self, state: &mut State, layout: &Layout, round: usize, scalars: &[f32], population: &Population) {
        let steps = self.steps(round, population);
        let stride = |(number, (&(seed, rate), slopes)): (usize, (&(u64, f32), _))| {
            let renews = self.hiso.filter(|hiso| hiso.every_step || number + 1 == steps.len());
            Stride { seed, slopes, rate, renewal: renews.map_or(0.0, |hiso| (1.0 - hiso.smoothing.0) as f32) }
        };
        let strides =
            Vec::from_iter(steps.iter().zip(scalars.chunks(self.perturbations(round))).enumerate().map(stride));
        self.point(state, layout).take(&strides, self.inertia(population));
    }
}

impl DeComFl {
    /// Each of these members' slopes at one of its steps, and its losses there.
    fn measure(
        &self,
        group: &Group,
        point: &Point,
        members: std::ops::Range<usize>,
        step: usize,
        seed: u64,
    ) -> Vec<(Vec<f32>, Tally)> {
        let (mu, count) = (self.mu.0 as f32, self.perturbations(group.round));
        let along =
            |distance: f32, count: usize| (0..count as u32).map(move |number| (Direction { seed, number }, distance));
        let (behind, span) =
            if self.estimator == Estimator::Central { (along(-mu, count), 2.0 * mu) } else { (along(0.0, 1), mu) };
        let shifts: Vec<Shift> = along(mu, count).chain(behind).collect();
        let of_member = |tallies: Vec<Tally>| {
            let (ahead, behind) = tallies.split_at(count);
            let slope = |(ahead, behind): (&Tally, &Tally)| ((ahead.loss() - behind.loss()) / f64::from(span)) as f32;
            // The mean of both sides is the loss at the point itself, near enough to spare a pass.
            let mut here: Tally = if self.estimator == Estimator::Central { &tallies[..] } else { behind }.iter().sum();
            here.examples = ahead[0].examples;
            (ahead.iter().zip(behind.iter().cycle()).map(slope).collect(), here)
        };
        group.probe(point, &shifts, members, step).into_iter().map(of_member).collect()
    }

    /// Each step's seed and rate.
    fn steps(&self, round: usize, population: &Population) -> Vec<(u64, f32)> {
        let factor = self.changes(round).find_map(|change| change.lr_factor).map_or(1.0, |factor| factor.0);
        let mut random = population.seed.stream(Purpose::Directions, [round, 0]);
        population.rates(round, 0).into_iter().map(|rate| (random.random(), (rate * factor) as f32)).collect()
    }

    fn perturbations(&self, round: usize) -> usize {
        self.changes(round).find_map(|change| change.perturbations).unwrap_or(self.perturbations).get().into()
    }

    /// Those that have come by this round, the latest first.
    fn changes(&self, round: usize) -> impl Iterator<Item = &Change> {
        self.schedule.iter().rev().filter(move |change| change.after.get() < round)
    }

    fn inertia(&self, population: &Population) -> Inertia {
        let Descent { momentum, weight_decay, .. } = population.descent();
        Inertia {
            momentum: momentum as f32,
            weight_decay: weight_decay as f32,
            epsilon: self.hiso.map_or(0.0, |hiso| hiso.epsilon.0 as f32),
        }
    }

    /// It shares the state's memory.
    fn point<'a>(&self, state: &State, layout: &'a Layout) -> Point<'a> {
        let [velocity, curvature] =
            [VELOCITY, CURVATURE].map(|name| state.buffers.get(name).map(Tensor::shallow_clone));
        Point { layout, values: state.values.shallow_clone(), velocity, curvature }
    }
}
