//! The log of an algorithm whose rounds are replayed: each round's aggregated scalars, and how far each client has read.

use std::collections::HashMap;

use tch::{Device, Kind, Tensor};

use super::{Cohort, Population, Replay, Selection, State, Traffic};
use crate::compute::{Layout, host_slice};

/// Round after round. A round that moved nothing has NaNs.
const SCALARS: &str = "scalars";
const SEED_BYTES: usize = size_of::<u64>();

pub struct Journal<'a> {
    replay: &'a dyn Replay,
    layout: &'a Layout,
    population: Population<'a>,
    /// The scalars before each round, from the first on, as far as they have been asked for.
    starts: Vec<usize>,
    /// The state's scalars are its first part. Adding to it leaves those as a checkpoint may be reading them.
    room: Tensor,
    /// For each client that has taken part, the first round that it has not replayed.
    next_rounds: HashMap<usize, usize>,
}

impl<'a> Journal<'a> {
    pub fn new(replay: &'a dyn Replay, layout: &'a Layout, population: Population<'a>) -> Self {
        Self {
            replay,
            layout,
            population,
            starts: vec![0],
            room: Tensor::from_slice::<f32>(&[]),
            next_rounds: HashMap::new(),
        }
    }

    pub fn is_empty(state: &State) -> bool {
        !state.notes.contains_key(SCALARS)
    }

    /// Moves the state by one round's scalars.
    pub fn apply(&self, state: &mut State, round: usize, scalars: &[f32]) {
        for (name, initial) in self.replay.buffers(&self.population.descent()) {
            drop(state.update(name, initial, Tensor::shallow_clone));
        }
        if !scalars[0].is_nan() {
            self.replay.apply(state, self.layout, round, scalars, &self.population);
        }
    }

    /// Moves a state by these rounds of its log, as a client does that comes back.
    pub fn catch_up(&mut self, state: &mut State, rounds: std::ops::RangeInclusive<usize>) {
        for round in rounds {
            let (own, log) = (self.start(round)..self.start(round + 1), state.notes[SCALARS].shallow_clone());
            self.apply(state, round, &host_slice(&log)[own]);
        }
    }

    /// Logs a round, and gives what its clients would exchange: their scalars, and the seeds and scalars that they missed.
    pub(super) fn record(
        &mut self,
        state: &mut State,
        selection: Selection,
        cohort: &Cohort,
        scalars: &[f32],
    ) -> Traffic {
        let (round, start) = (cohort.round, self.start(cohort.round) as i64);
        let end = start + scalars.len() as i64;
        if self.room.size()[0] < end {
            self.room = Tensor::empty([2 * end], (Kind::Float, Device::Cpu));
            state.notes.get(SCALARS).inspect(|earlier| self.room.narrow(0, 0, start).copy_(earlier));
        }
        self.room.slice(0, start, end, 1).copy_(&Tensor::from_slice(scalars));
        state.notes.insert(SCALARS.to_owned(), self.room.narrow(0, 0, end));

        if self.next_rounds.is_empty() {
            // A job that carries a run on draws the earlier cohorts again.
            for earlier in 1..round {
                self.next_rounds
                    .extend(selection.draw(&self.population, earlier).into_iter().map(|client| (client, earlier)));
            }
        }
        let (steps, mut down) = (self.replay.shape(round, &self.population)[0], 0);
        for client in cohort.members.iter().map(|member| member.client).chain(cohort.dropped.iter().copied()) {
            let next = self.next_rounds.insert(client, round).unwrap_or(1);
            down += (round + 1 - next) * steps * SEED_BYTES + (start as usize - self.start(next)) * size_of::<f32>();
        }
        Traffic { up: cohort.members.len() * size_of_val(scalars), down }
    }

    fn start(&mut self, round: usize) -> usize {
        for earlier in self.starts.len()..round {
            self.starts.push(
                self.starts[earlier - 1] + self.replay.shape(earlier, &self.population).iter().product::<usize>(),
            );
        }
        self.starts[round - 1]
    }
}
