//! Arguments in, text and progress out.

mod arguments;
mod progress;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use log::{Level, LevelFilter};

use self::arguments::{Arguments, Command, MappingArguments, RunArguments};
use self::progress::Progress;
use crate::cluster::{self, Placement, Slot, World};
use crate::run::{Job, Registries};

/// The whole program, over these tasks and algorithms.
pub fn main(registries: &Registries) -> ExitCode {
    let Arguments { command } = Arguments::parse();
    cluster::fail_on_panic();
    start_logging();
    match command {
        Command::Run(arguments) => {
            // The world outlives any error, since dropping it would wait for the other ranks.
            let world = or_fail(World::join());
            or_fail(run(&world, &arguments, registries));
        }
        Command::Topology(arguments) => or_fail(topology(&arguments)),
    }
    ExitCode::SUCCESS
}

fn or_fail<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| cluster::fail(&format!("{error:#}")))
}

fn run(world: &World, arguments: &RunArguments, registries: &Registries) -> Result<()> {
    let placement = Placement::agree(world, arguments.device, || arguments.request())?;
    if world.is_root() {
        say(&placement);
    }
    let usual_output = || Path::new("runs").join(arguments.experiment.file_stem().unwrap_or_default());
    let output = arguments.output.clone().unwrap_or_else(usual_output);
    let job = Job { file: &arguments.experiment, overrides: &arguments.overrides, output, registries };
    job.run(world, placement.seat(world.rank()), &mut Progress::default())
}

fn topology(arguments: &MappingArguments) -> Result<()> {
    let slots = arguments.read()?.slots;
    let width = slots.iter().map(|slot| slot.host.chars().count()).max().unwrap_or(0);
    for (rank, Slot { host, gpu }) in slots.iter().enumerate() {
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
