//! What the environment tells of how this process was started.

use std::env;
use std::io::IsTerminal;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// One of these is set by `mpirun`, `mpiexec`, `srun` with a process manager, and Cray's launchers.
const RANK_VARIABLES: [&str; 6] =
    ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE"];

/// Without a launcher MPI is not started at all, which saves its helper process and a third of a second.
pub(super) fn is_launched() -> bool {
    let several_slurm_tasks = env::var("SLURM_STEP_NUM_TASKS").is_ok_and(|tasks| tasks != "1");
    several_slurm_tasks || RANK_VARIABLES.iter().any(|name| env::var_os(name).is_some())
}

/// The rank and the number of ranks that the launcher meant, which MPI does not learn from another MPI's launcher.
pub(super) fn intended_place() -> Option<(usize, usize)> {
    let number = |name| env::var(name).ok()?.parse().ok();
    let names = [
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        ["PMI_RANK", "PMI_SIZE"],
        ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
    ];
    names.into_iter().find_map(|[rank, size]| number(rank).zip(number(size)))
}

/// Until SLURM ends the job. It says so from version 23.02 on.
pub(super) fn time_left() -> Option<Duration> {
    let end = UNIX_EPOCH.checked_add(Duration::from_secs(env::var("SLURM_JOB_END_TIME").ok()?.parse().ok()?))?;
    end.duration_since(SystemTime::now()).ok()
}

/// Whether Open MPI bound this rank to a core or socket although nobody asked it to.
pub(super) fn is_bound_by_default() -> bool {
    let is_request = |word: &str| {
        ["bind", "map-by", "mapping_policy", "rankfile", "cpu-", "cpu_set", "cpu_list"]
            .iter()
            .any(|part| word.contains(part))
    };
    // Version 4 passes its options on in the environment. Those of version 5 show only on `mpirun`'s own host.
    let mut variables = env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let is_in_environment = variables
        .any(|variable| variable.contains("_MCA_") && is_request(&variable) && !variable.ends_with("=:oversubscribe"));
    let command = std::fs::read(format!("/proc/{}/cmdline", std::os::unix::process::parent_id())).unwrap_or_default();
    let command = String::from_utf8_lossy(&command);
    let mut words = command.split('\0');
    let is_plain_version_5 = words.next().is_some_and(|program| program.ends_with("prterun")) && !words.any(is_request);
    !is_in_environment && (env::var_os("OMPI_MCA_orte_bound_at_launch").is_some() || is_plain_version_5)
}

/// Whether standard output ends at a terminal. `mpirun` gives each rank a terminal of its own even when its own output
/// goes to a log, so there it is `mpirun`'s that counts.
pub fn is_watched() -> bool {
    let launcher_has_terminal = || {
        let output = std::fs::read_link(format!("/proc/{}/fd/1", std::os::unix::process::parent_id()));
        output.is_ok_and(|path| path.starts_with("/dev/pts") || path.to_string_lossy().starts_with("/dev/tty"))
    };
    std::io::stdout().is_terminal() && (!is_launched() || launcher_has_terminal())
}

pub fn host_name() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}
