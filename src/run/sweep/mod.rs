//! Many runs of one experiment, in one job or in a share of many.

mod points;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use self::points::{Point, SweepFile};
use super::earlier::Earlier;
use super::folder::{CONFIG, checkpoints_in};
use super::identity::Identity;
use super::plan::Plan;
use super::report::{self, Options, Planned};
use super::summary::Summary;
use super::{Guard, Job, Observer, Override, Registries, durable, parties};
use crate::cluster::{Seat, World};
use crate::compute::Seed;
use crate::task::Tally;

pub struct Sweep<'a> {
    file: SweepFile,
    points: Vec<Point>,
    pub output: PathBuf,
    registries: &'a Registries,
}

/// One of so many jobs that divide a sweep's runs among them, from 1.
#[derive(Clone, Copy)]
pub struct Share(usize, usize);

impl FromStr for Share {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split_once('/').and_then(|(own, all)| own.parse().ok().zip(all.parse().ok()));
        numbers
            .filter(|&(own, all)| (1..=all).contains(&own))
            .map(|(own, all)| Self(own, all))
            .ok_or("expected N/COUNT with N from 1, such as 3/24")
    }
}

/// What rank 0 found, having checked every point.
#[derive(Serialize, Deserialize)]
pub struct Schedule {
    pub runs: usize,
    /// The numbers of those that this job is to start or carry on.
    pub pending: Vec<usize>,
    pub ranks_per_run: usize,
    #[serde(skip)]
    planned: Vec<Planned>,
}

impl<'a> Sweep<'a> {
    /// Every rank calls this. `overrides` come before those of each point.
    pub fn read(
        world: &World,
        path: &Path,
        overrides: &[Override],
        output: PathBuf,
        registries: &'a Registries,
    ) -> Result<Self> {
        let parse = |text: &str| {
            SweepFile::parse(text, path)
                .and_then(|file| Ok((file.points(overrides)?, file)))
                .context(path.display().to_string())
        };
        let text = world.share(|| crate::settings::read_text(path).and_then(|text| parse(&text).map(|_| text)))?;
        parse(&text).map(|(points, file)| Self { file, points, output, registries })
    }

    pub fn report_options(&self) -> &Options {
        &self.file.report
    }

    /// Reads each point's data and lays out its model, and writes nothing.
    pub fn check(&self, ranks: usize, ranks_per_run: Option<NonZeroUsize>, share: Option<Share>) -> Result<Schedule> {
        let (mut planned, mut pending, mut filled, given) =
            (Vec::new(), Vec::new(), ranks, ranks_per_run.map(usize::from));
        ensure!(given.is_none_or(|given| given <= ranks), "--ranks-per-run is more than the job's {ranks} ranks");
        for point in &self.points {
            let mut check = || {
                let plan = Plan::new(&self.file.experiment, &point.with_seed(self.file.seeds[0])?, self.registries)?;
                let store = checkpoints_in(&self.output).client_store();
                let parts = plan.parts(self.registries)?;
                let is_split = parties::brief(&plan, &parts, &store, given)?.is_some();
                self.file.report.check(&Vec::from_iter(
                    parts.trainer.metrics(&Tally::default(), &plan.dataset.classes).into_iter().map(|(name, _)| name),
                ))?;
                filled = filled.min(if is_split { 1 } else { plan.clients.per_round + 1 });
                let mut identity = Identity::of(&plan.experiment, &plan.source)?;
                for &seed in &self.file.seeds {
                    identity.experiment.seed = Seed(seed);
                    let is_ours = share.is_none_or(|Share(own, all)| planned.len() % all == own - 1);
                    if is_ours && !has_ended(&self.output.join(point.folder(seed)), &identity)? {
                        pending.push(planned.len());
                    }
                    planned.push(Planned { folder: point.folder(seed), experiment: identity.experiment.tree()? });
                }
                anyhow::Ok(())
            };
            check().with_context(|| format!("the point {}", point.name))?;
        }
        // A run on one rank sends nothing and leaves no rank idle, so runs go side by side as far as there are any.
        let ranks_per_run = given.unwrap_or((ranks / pending.len().max(1)).clamp(1, filled));
        Ok(Schedule { runs: planned.len(), pending, ranks_per_run, planned })
    }

    /// Every rank calls this. `observe` gives an observer for the run of this name.
    pub fn run<O: Observer>(
        &self,
        world: &World,
        seat: &Seat,
        guard: &Guard,
        schedule: &Schedule,
        observe: impl Fn(&str) -> O,
    ) -> Result<()> {
        world.share(|| {
            durable::publish(&self.output.join(report::PLANNED), &serde_json::to_string(&schedule.planned)?)
        })?;
        let (teams, seeds) = (world.size() / schedule.ranks_per_run, &self.file.seeds);
        world.in_teams(schedule.ranks_per_run, |team, number| {
            for run in schedule.pending.iter().skip(number).step_by(teams) {
                let (point, seed) = (&self.points[run / seeds.len()], seeds[run % seeds.len()]);
                let (name, overrides) = (point.folder(seed), &point.with_seed(seed)?);
                let job = Job {
                    file: &self.file.experiment,
                    overrides,
                    output: self.output.join(&name),
                    registries: self.registries,
                };
                let divergence = job.run(team, seat, guard, &mut observe(&name)).context(name.clone())?;
                divergence.inspect(|error| log::info!("{name}: diverged in {error:#}"));
            }
            Ok(())
        })
    }
}

/// A run that diverged would only do so again.
fn has_ended(folder: &Path, identity: &Identity) -> Result<bool> {
    let is_unchanged = std::fs::read_to_string(folder.join(CONFIG)).ok() == Some(identity.experiment.to_yaml()?);
    let is_finished = Earlier::find(folder, identity)?.is_some_and(|earlier| earlier.finishes(identity, folder));
    Ok(is_finished || is_unchanged && Summary::read(folder).diverged.is_some())
}
