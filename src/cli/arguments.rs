//! The command line.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use crate::cluster::{DeviceChoice, Mapping, Request};
use crate::run::Override;

/// A federated-learning simulator for HPC clusters
#[derive(Parser)]
#[command(version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run an experiment, under mpirun or srun or as one process
    #[command(after_help = "Examples:
  fedmpi run experiments/demo.yaml
  mpirun -n 5 fedmpi run experiments/demo.yaml --set client.lr=1e-4 --output runs/slower
  mpirun -n 3 fedmpi run experiments/demo.yaml --gpu-mapping-file gpu_mapping/workstation.yaml --gpu-mapping-key two_gpus")]
    Run(RunArguments),
    /// Print each rank's host and device under a GPU mapping, without starting MPI
    Topology(MappingArguments),
}

#[derive(Args)]
pub struct RunArguments {
    /// The experiment's YAML file
    pub experiment: PathBuf,
    /// The run folder [default: runs/ and the experiment's name]
    #[arg(long, short, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// Override a key of the experiment with a YAML value; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub overrides: Vec<Override>,
    /// Where workers train
    #[arg(long, value_enum, default_value_t)]
    pub device: DeviceChoice,
    #[command(flatten)]
    mapping: MappingArguments,
    /// Without a mapping: put rank j on GPU (j - 1) modulo this, as FedML does
    #[arg(long, alias = "gpu_num_per_server", value_name = "COUNT")]
    gpu_num_per_server: Option<NonZeroUsize>,
}

#[derive(Args)]
pub struct MappingArguments {
    /// A GPU mapping file in FedML's format [with only a key: gpu_mapping.yaml]
    #[arg(long, alias = "gpu_mapping_file", value_name = "FILE")]
    gpu_mapping_file: Option<PathBuf>,
    /// The layout to take from that file [default: mapping_default]
    #[arg(long, alias = "gpu_mapping_key", value_name = "KEY")]
    gpu_mapping_key: Option<String>,
}

impl RunArguments {
    /// FedML's scripts often pass both a mapping and a count, and the mapping wins.
    pub fn request(&self) -> Result<Request> {
        if self.mapping.gpu_mapping_file.is_some() || self.mapping.gpu_mapping_key.is_some() {
            return self.mapping.read().map(Request::Mapping);
        }
        Ok(self.gpu_num_per_server.map_or(Request::Dealt, Request::PerServer))
    }
}

impl MappingArguments {
    pub fn read(&self) -> Result<Mapping> {
        let file = self.gpu_mapping_file.as_deref().unwrap_or(Path::new("gpu_mapping.yaml"));
        Mapping::read(file, self.gpu_mapping_key.as_deref().unwrap_or("mapping_default"))
    }
}
