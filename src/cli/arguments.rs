//! The command line.

use std::num::{NonZeroU16, NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use super::many::{ReportArguments, SweepArguments};
use super::trained::{EvaluateArguments, ExportArguments, GenerateArguments};
use crate::cluster::{DeviceChoice, HostfileFormat, Mapping, Needs, Placement, Request, World};
use crate::run::{Job, Override, Registries};

/// A federated-learning simulator for HPC clusters
#[derive(Parser)]
#[command(version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Have every rank say what it does
    #[arg(long, short, global = true)]
    pub verbose: bool,
    /// The time between lines of progress, where there is no terminal for a bar
    #[arg(long, global = true, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub progress_every: Duration,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run an experiment, under mpirun or srun or as one process
    #[command(after_help = "Examples:
  fedmpi run experiments/demo.yaml
  mpirun -n 5 fedmpi run experiments/demo.yaml --set client.lr=1e-4 --output runs/slower
  mpirun -n 3 fedmpi run experiments/demo.yaml --gpu-mapping-file gpu_mapping/workstation.yaml --gpu-mapping-key two_gpus")]
    Run(RunArguments),
    /// Check an experiment and fetch its model, with no GPU and no MPI launch
    #[command(after_help = "Examples:
  fedmpi check experiments/tagging.yaml
  fedmpi check experiments/demo.yaml --set data.train=mine.csv --gpu-mapping-file gpu_mapping/one_node.yaml")]
    Check(CheckArguments),

    /// Run an experiment over a grid of settings and seeds, and report on the runs
    #[command(after_help = "Examples:
  fedmpi sweep experiments/sweeps/algorithms.yaml --check
  mpirun -n 8 fedmpi sweep experiments/sweeps/algorithms.yaml
  sbatch --array=1-24 jobs/sweep_array.sbatch experiments/sweeps/algorithms.yaml")]
    Sweep(SweepArguments),

    /// Compare runs: a table of means over seeds, and plots
    #[command(after_help = "Examples:
  fedmpi report runs/algorithms
  fedmpi report runs/plain-* runs/private-* --metric f1 --target 0.8 --output figures")]
    Report(ReportArguments),
    /// Print each rank's host and device under a GPU mapping, and write or check its host file
    #[command(after_help = "Examples:
  fedmpi topology --gpu-mapping-file gpu_mapping/several_nodes.yaml --write-hostfile hosts")]
    Topology(TopologyArguments),
    /// Score a run's model on a file, and write its predictions
    #[command(after_help = "Examples:
  fedmpi evaluate runs/demo
  fedmpi evaluate runs/demo/models/best other.csv --set data.text=request
  fedmpi evaluate runs/sft dev-v1.1.json --set data.prompt= --set data.response= --set 'task.generation={max_new_tokens: 16}'")]
    Evaluate(EvaluateArguments),
    /// Have a language model continue a prompt, or each prompt of a file
    #[command(after_help = "Examples:
  fedmpi generate runs/sft 'Name three rivers.' --temperature 0.7 --top-p 0.9
  fedmpi generate HuggingFaceTB/SmolLM2-135M-Instruct --file prompts.txt > replies.jsonl")]
    Generate(GenerateArguments),
    /// Merge a run's adapter into its base model
    #[command(after_help = "Examples:
  fedmpi export runs/instructions --precision bf16 --output tuned")]
    Export(ExportArguments),

    /// Print the JSON Schema of an experiment, for editors
    #[command(after_help = "Examples:
  fedmpi schema > experiment.schema.json")]
    Schema,

    /// Print a script that completes fedmpi's commands in a shell
    #[command(after_help = "Examples:
  source <(fedmpi completions bash)
  fedmpi completions fish > ~/.config/fish/completions/fedmpi.fish")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct JobArguments {
    /// The experiment's YAML file
    experiment: PathBuf,
    /// The run folder [default: runs/ and the experiment's name]
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Override a key of the experiment with a YAML value; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<Override>,
}

#[derive(Args)]
pub struct RunArguments {
    #[command(flatten)]
    pub job: JobArguments,
    #[command(flatten)]
    pub launch: LaunchArguments,
}

#[derive(Args)]
pub struct LaunchArguments {
    #[command(flatten)]
    devices: DeviceArguments,
    #[command(flatten)]
    mapping: MappingArguments,
    /// Without a mapping: put rank j on GPU (j - 1) modulo this, as FedML does
    #[arg(long, alias = "gpu_num_per_server", value_name = "COUNT")]
    gpu_num_per_server: Option<NonZeroUsize>,
    /// Save and exit with status 75 shortly before this much time has passed: minutes, M:S, H:M:S or D-H:M:S
    #[arg(long, value_name = "TIME", value_parser = super::duration::parse)]
    pub time_limit: Option<Duration>,
    /// End the job when a rank gives no sign of life for this long; a busy rank does give them
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    pub silence_limit: NonZeroU64,
}

#[derive(Args)]
pub struct DeviceArguments {
    /// Where the model runs
    #[arg(long, value_enum, default_value_t)]
    pub device: DeviceChoice,
    /// Spread each worker's model over this many GPUs in a row, from the one that it is given
    #[arg(long, value_name = "COUNT", default_value = "1")]
    pub gpus_per_worker: NonZeroU16,
}

#[derive(Args)]
pub struct CheckArguments {
    #[command(flatten)]
    pub job: JobArguments,
    #[command(flatten)]
    pub mapping: MappingArguments,
    /// The number of ranks that the job will have [default: the mapping's]
    #[arg(long, short = 'n', value_name = "COUNT")]
    pub ranks: Option<NonZeroUsize>,
}

#[derive(Args)]
pub struct TopologyArguments {
    #[command(flatten)]
    pub mapping: MappingArguments,
    /// Write the MPI host file that fits the mapping
    #[arg(long, value_name = "FILE")]
    pub write_hostfile: Option<PathBuf>,
    /// The MPI to write it for
    #[arg(long, value_enum, default_value_t, value_name = "MPI", requires = "write_hostfile")]
    pub hostfile_format: HostfileFormat,
    /// Check that an MPI host file fits the mapping
    #[arg(long, value_name = "FILE")]
    pub check_hostfile: Option<PathBuf>,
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

impl JobArguments {
    pub fn job<'a>(&'a self, registries: &'a Registries) -> Job<'a> {
        let usual_output = || Path::new("runs").join(self.experiment.file_stem().unwrap_or_default());
        Job {
            file: &self.experiment,
            overrides: &self.overrides,
            output: self.output.clone().unwrap_or_else(usual_output),
            registries,
        }
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|time| !time.is_zero())
        .ok_or("expected a number above 0")
}

impl LaunchArguments {
    /// Every rank calls this, and rank 0 alone calls `root_trains`.
    pub fn place(&self, world: &World, root_trains: impl FnOnce() -> bool) -> Result<Placement> {
        let gpus_each = self.devices.gpus_per_worker.get().into();
        Placement::agree(world, self.devices.device, || {
            Ok((self.request()?, Needs { gpus_each, root_trains: root_trains() }))
        })
    }

    /// FedML's scripts often pass both a mapping and a count, and the mapping wins.
    fn request(&self) -> Result<Request> {
        let mapping = self.mapping.read_if_given()?.map(Request::Mapping);
        Ok(mapping.or(self.gpu_num_per_server.map(Request::PerServer)).unwrap_or(Request::Dealt))
    }
}

impl MappingArguments {
    pub fn read_if_given(&self) -> Result<Option<Mapping>> {
        (self.gpu_mapping_file.is_some() || self.gpu_mapping_key.is_some()).then(|| self.read()).transpose()
    }

    pub fn read(&self) -> Result<Mapping> {
        let file = self.gpu_mapping_file.as_deref().unwrap_or(Path::new("gpu_mapping.yaml"));
        Mapping::read(file, self.gpu_mapping_key.as_deref().unwrap_or("mapping_default"))
    }
}
