//! `summary.json`: what a report needs of a run besides its metrics and its experiment.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::durable;
use super::plan::Plan;
use crate::activity::Times;
use crate::cluster::{Seat, mpi_version};
use crate::compute::libtorch_version;
use crate::data::Split;

const FILE: &str = "summary.json";
const MOST_CLIENTS_SHOWN: usize = 100;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    /// The message that the last job ended with.
    pub diverged: Option<String>,
    pub versions: BTreeMap<String, String>,
    /// For each job, its ranks.
    pub jobs: Vec<Vec<Rank>>,
    /// Each client's training examples.
    pub sizes: Vec<usize>,
    pub classes: Vec<String>,
    /// For clients at even steps among them all: how often each has each of its classes, the commonest first.
    pub labels: Vec<Vec<(usize, usize)>>,
}

#[derive(Serialize, Deserialize)]
pub struct Rank {
    pub host: String,
    pub device: String,
    pub threads: usize,
    pub seconds: Times,
}

impl Summary {
    /// Nothing depends on it, so one that is missing or damaged is empty.
    pub fn read(run: &Path) -> Self {
        std::fs::read(run.join(FILE)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }

    /// Adds a job on these seats.
    pub fn begin(run: &Path, plan: &Plan, seats: &[Seat]) -> Result<Self> {
        let (clients, classes) = (&plan.clients.train, plan.dataset.classes.predictable());
        let counts = |own: &Vec<u32>| {
            let mut counts = BTreeMap::<usize, usize>::new();
            let examples = own.iter().map(|&example| &plan.dataset.examples.get(Split::Train)[example as usize]);
            examples
                .flat_map(|example| plan.dataset.classes_of(example))
                .for_each(|class| *counts.entry(class as usize).or_default() += 1);
            let mut counts = Vec::from_iter(counts);
            counts.sort_by_key(|(_, count)| Reverse(*count));
            counts
        };
        let shown = if classes.is_empty() { 0 } else { clients.len().min(MOST_CLIENTS_SHOWN) };
        let versions = [
            ("fedmpi", env!("CARGO_PKG_VERSION").to_owned()),
            ("libtorch", libtorch_version()),
            ("MPI", mpi_version()),
        ];
        let mut summary = Self {
            diverged: None,
            versions: versions.map(|(name, version)| (name.to_owned(), version)).into(),
            jobs: Self::read(run).jobs,
            sizes: clients.iter().map(Vec::len).collect(),
            classes: classes.to_vec(),
            labels: (0..shown).map(|place| counts(&clients[place * clients.len() / shown])).collect(),
        };
        let rank = |seat: &Seat| Rank {
            host: seat.host.clone(),
            device: seat.device_name(),
            threads: seat.threads,
            seconds: Times::default(),
        };
        summary.jobs.push(seats.iter().map(rank).collect());
        summary.write(run, |_| Times::default()).map(|()| summary)
    }

    /// With each rank's times in the present job.
    pub fn write(&mut self, run: &Path, times: impl Fn(usize) -> Times) -> Result<()> {
        self.jobs.last_mut().into_iter().flatten().enumerate().for_each(|(rank, own)| own.seconds = times(rank));
        durable::publish(&run.join(FILE), &(serde_json::to_string(self)? + "\n"))
    }
}
