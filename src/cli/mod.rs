//! Arguments in, text and progress out.

mod arguments;
mod duration;
mod many;
mod overview;
mod program;
mod progress;
mod trained;

use std::collections::HashSet;
use std::io::Write;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use log::{Level, LevelFilter};

use self::arguments::{Arguments, CheckArguments, Command, RunArguments, TopologyArguments};
use self::many::SweepArguments;
pub use self::program::Program;
use self::progress::Progress;
use crate::cluster::{self, Slot, World};
use crate::run::{Guard, Registries, schema};

/// The whole program, over these tasks and algorithms.
fn main(registries: &Registries) -> ExitCode {
    let Arguments { command, verbose, progress_every } = Arguments::parse();
    cluster::fail_on_panic();
    start_logging(verbose);
    // The world outlives any error, since dropping it would wait for the other ranks.
    let world = match &command {
        Command::Run(RunArguments { launch, .. }) | Command::Sweep(SweepArguments { launch, .. }) => {
            Some(or_fail(World::join(Duration::from_secs(launch.silence_limit.get()))))
        }
        _ => None,
    };
    if world.as_ref().is_none_or(World::is_root) {
        progress::tell_of_long_work(progress_every);
    }
    let world = || world.as_ref().expect("the command has joined its world");
    match command {
        Command::Run(arguments) => or_fail(run(world(), &arguments, progress_every, registries)),
        Command::Sweep(arguments) => or_fail(arguments.carry_out(world(), progress_every, registries)),
        Command::Report(arguments) => or_fail(arguments.carry_out()),
        Command::Schema => say(format_args!("{:#}", schema::of(registries))),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "fedmpi", &mut script);
            say(String::from_utf8_lossy(&script));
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

fn run(world: &World, arguments: &RunArguments, interval: Duration, registries: &Registries) -> Result<()> {
    let job = arguments.job.job(registries);
    let placement = arguments.launch.place(world, || job.is_split())?;
    if world.is_root() {
        say(&placement);
    }
    let guard = Guard::start(world, arguments.launch.time_limit, true);
    let divergence = job.run(world, placement.seat(world.rank()), &guard, &mut Progress::new(interval, None))?;
    divergence.map_or(Ok(()), Err)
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

fn start_logging(verbose: bool) {
    let (mut logger, told) = (env_logger::Builder::new(), Mutex::new(HashSet::new()));
    logger.filter_module("fedmpi", if verbose { LevelFilter::Debug } else { LevelFilter::Info }).parse_default_env();
    logger.format(move |_, record| {
        let line = match record.level() {
            Level::Info => record.args().to_string(),
            Level::Warn => format!("note: {}", record.args()),
            level => format!("{}: {}", level.as_str().to_lowercase(), record.args()),
        };
        // Each run of a sweep would say the same of its data.
        if record.level() == Level::Warn && !told.lock().is_ok_and(|mut told| told.insert(line.clone())) {
            return Ok(());
        }
        progress::beside_bar(|| std::io::stderr().write_all((line + "\n").as_bytes()))
    });
    logger.init();
}
