//! The commands over many runs.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::arguments::LaunchArguments;
use super::progress::Progress;
use super::say;
use crate::cluster::World;
use crate::run::report::{self, Options};
use crate::run::{Guard, Override, Registries, Share, Sweep};

const REPORT: &str = "report";

#[derive(Args)]
pub struct ReportArguments {
    /// Run folders, a sweep's folder, or folders that hold any
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// The folder to write [default: report/ in the one folder that is named, or else in the working folder]
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
pub struct SweepArguments {
    /// The sweep's YAML file
    sweep: PathBuf,
    /// The folder of its runs [default: runs/ and the sweep's name]
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Override a key of the experiment in every run; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<Override>,
    /// Check every point and fetch its model, and start no run
    #[arg(long)]
    check: bool,
    /// The ranks of each run [default: as few as keep all ranks at work]
    #[arg(long, value_name = "COUNT")]
    ranks_per_run: Option<NonZeroUsize>,
    /// Do only this share of the runs, as one task of a job array
    #[arg(long, value_name = "N/COUNT")]
    share: Option<Share>,
    #[command(flatten)]
    pub launch: LaunchArguments,
}

impl ReportArguments {
    pub fn carry_out(&self) -> Result<()> {
        let usual = if let [only] = &self.runs[..] { only.join(REPORT) } else { REPORT.into() };
        compare(&self.runs, &self.options, self.output.as_ref().unwrap_or(&usual))
    }
}

impl SweepArguments {
    pub fn carry_out(&self, world: &World, interval: Duration, registries: &Registries) -> Result<()> {
        let output =
            self.output.clone().unwrap_or_else(|| Path::new("runs").join(self.sweep.file_stem().unwrap_or_default()));
        let sweep = Sweep::read(world, &self.sweep, &self.overrides, output, registries)?;
        let placement = (!self.check).then(|| self.launch.place(world, || true)).transpose()?;
        let guard = Guard::start(world, self.launch.time_limit, false);
        let schedule = world.share(|| sweep.check(world.size(), self.ranks_per_run, self.share))?;
        if world.is_root() {
            let (runs, pending, each) = (schedule.runs, schedule.pending.len(), schedule.ranks_per_run);
            say(format_args!(
                "runs: {runs} are sound, and this job has {pending} to do, {} at a time on {each} rank(s) each",
                world.size() / each
            ));
        }
        let Some(placement) = placement else { return Ok(()) };
        sweep
            .run(world, placement.seat(world.rank()), &guard, &schedule, |name| Progress::new(interval, Some(name)))?;
        if world.is_root() {
            compare(std::slice::from_ref(&sweep.output), sweep.report_options(), &sweep.output.join(REPORT))
        } else {
            Ok(())
        }
    }
}

fn compare(runs: &[PathBuf], options: &Options, output: &Path) -> Result<()> {
    say(report::compare(runs, options, &std::path::absolute(output)?)?);
    log::info!("the page, the tables and the plots are in {}", output.display());
    Ok(())
}
