//! Arguments in, text and progress out.

mod arguments;
mod duration;
mod overview;
mod program;
mod progress;
mod trained;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use log::{Level, LevelFilter};

use self::arguments::{Arguments, CheckArguments, Command, RunArguments, TopologyArguments};
pub use self::program::Program;
use self::progress::Progress;
use crate::cluster::{self, Needs, Placement, Slot, World};
use crate::run::Registries;

/// The whole program, over these tasks and algorithms.
fn main(registries: &Registries) -> ExitCode {
    let Arguments { command } = Arguments::parse();
    cluster::fail_on_panic();
    start_logging();
    match command {
        Command::Run(arguments) => {
            // The world outlives any error, since dropping it would wait for the other ranks.
            let world = or_fail(World::join(Duration::from_secs(arguments.silence_limit.get())));
            or_fail(run(&world, &arguments, registries));
        }
        Command::Check(arguments) => or_fail(check(&arguments, registries)),
        Command::Evaluate(arguments) => or_fail(arguments.carry_out(registries)),
        Command::Generate(arguments) => or_fail(arguments.carry_out()),
        Command::Export(arguments) => or_fail(arguments.carry_out()),
        Command::Topology(arguments) => or_fail(topology(&arguments)),
    }
    ExitCode::SUCCESS
}

fn or_fail<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| cluster::fail(&format!("{error:#}")))
}

fn run(world: &World, arguments: &RunArguments, registries: &Registries) -> Result<()> {
    let job = arguments.job.job(registries);
    let needs = || Needs { gpus_each: arguments.devices.gpus_per_worker.get().into(), root_trains: job.is_split() };
    let placement = Placement::agree(world, arguments.devices.device, || Ok((arguments.request()?, needs())))?;
    if world.is_root() {
        say(&placement);
    }
    job.run(world, placement.seat(world.rank()), arguments.time_limit, &mut Progress::default())
}

fn check(arguments: &CheckArguments, registries: &Registries) -> Result<()> {
    let mapping = arguments.mapping.read_if_given()?;
    let ranks = arguments.ranks.map(usize::from).or(mapping.as_ref().map(|mapping| mapping.slots.len()));
    if let Some((mapping, ranks)) = mapping.as_ref().zip(ranks) {
        mapping.check_size(ranks)?;
        say(format_args!("mapping:  {} places {ranks} ranks", mapping.origin));
    }
    let overview = arguments.job.job(registries).check(ranks)?;
    overview::show(&overview);
    overview::show_costs(&overview);
    say("ready: the experiment, its data and its model are sound, and the job needs no network");
    Ok(())
}

fn topology(arguments: &TopologyArguments) -> Result<()> {
    let mapping = arguments.mapping.read()?;
    if let Some(file) = &arguments.check_hostfile {
        mapping.check_hostfile(file)?;
        log::info!("{} fits the mapping", file.display());
    }
    if let Some(file) = &arguments.write_hostfile {
        std::fs::write(file, mapping.hostfile(arguments.hostfile_format)?)
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    let width = mapping.slots.iter().map(|slot| slot.host.chars().count()).max().unwrap_or(0);
    for (rank, Slot { host, gpu }) in mapping.slots.iter().enumerate() {
        say(format_args!("{rank:<4}  {host:width$}  cuda:{gpu}"));
    }
    Ok(())
}

/// Prints a line. A reader that has gone away, such as `head`, is no reason to lose a run.
fn say(line: impl std::fmt::Display) {
    drop(writeln!(std::io::stdout(), "{line}"));
}

fn start_logging() {
    let mut logger = env_logger::Builder::new();
    logger.filter_module("fedmpi", LevelFilter::Info).parse_default_env();
    logger.format(|output, record| match record.level() {
        Level::Info => writeln!(output, "{}", record.args()),
        Level::Warn => writeln!(output, "note: {}", record.args()),
        level => writeln!(output, "{}: {}", level.as_str().to_lowercase(), record.args()),
    });
    logger.init();
}
