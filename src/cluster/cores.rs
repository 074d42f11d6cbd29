//! The cores that a rank may use, and its share of them.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cores {
    /// Physical cores in the CPU mask, each by its first hardware thread. A second thread adds no arithmetic.
    pub ids: BTreeSet<usize>,
    /// A container's CPU quota, where that is below the mask.
    pub quota: Option<usize>,
    /// `OMP_NUM_THREADS`.
    pub asked: Option<usize>,
}

impl Cores {
    pub fn own() -> Self {
        let cpus: Vec<usize> = mask_of(0).map_or_else(Vec::new, |mask| {
            // SAFETY: the index is within the set.
            (0..libc::CPU_SETSIZE as usize).filter(|&cpu| unsafe { libc::CPU_ISSET(cpu, &mask) }).collect()
        });
        let first_sibling = |&cpu: &usize| {
            let siblings =
                std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
            siblings.ok().and_then(|list| list.trim().split([',', '-']).next()?.parse().ok()).unwrap_or(cpu)
        };
        Self {
            ids: cpus.iter().map(first_sibling).collect(),
            quota: std::thread::available_parallelism().ok().map(usize::from).filter(|&quota| quota < cpus.len()),
            asked: std::env::var("OMP_NUM_THREADS").ok().and_then(|threads| threads.parse().ok()),
        }
    }

    /// The threads for this rank, one of a host's `workers`. Each core is shared equally among those that may use it.
    pub fn threads(&self, workers: &[&Self]) -> usize {
        let mut users: HashMap<usize, f64> = HashMap::new();
        workers.iter().flat_map(|worker| &worker.ids).for_each(|&core| *users.entry(core).or_default() += 1.0);
        let share = (self.ids.iter().map(|core| 1.0 / users[core]).sum::<f64>() + 1e-6) as usize;
        self.asked.unwrap_or(share.min(self.quota.map_or(usize::MAX, |quota| quota / workers.len()))).max(1)
    }
}

/// Takes the launcher's own CPU mask, which is all that the job was given, and starts the program again under it.
/// OpenMP counted the cores when it was loaded, and would go on treating its threads as too many for them.
pub fn undo_binding() {
    let Some((own, wider)) = mask_of(0).zip(mask_of(std::os::unix::process::parent_id() as libc::pid_t)) else {
        return;
    };
    // SAFETY: the size is the set's own. On any failure the program goes on as it is, which is only slower.
    let is_widened = unsafe {
        libc::CPU_COUNT(&wider) > libc::CPU_COUNT(&own)
            && libc::sched_setaffinity(0, size_of_val(&wider), &raw const wider) == 0
            && mask_of(0).is_some_and(|now| libc::CPU_COUNT(&now) > libc::CPU_COUNT(&own))
    };
    if let Some(program) = std::env::current_exe().ok().filter(|_| is_widened) {
        drop(Command::new(program).args(std::env::args_os().skip(1)).exec());
    }
}

fn mask_of(process: libc::pid_t) -> Option<libc::cpu_set_t> {
    // SAFETY: an empty set is all zeros, and the size is the set's own.
    unsafe {
        let mut mask = std::mem::zeroed();
        (libc::sched_getaffinity(process, size_of_val(&mask), &raw mut mask) == 0).then_some(mask)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn threads(workers: &[Cores]) -> Vec<usize> {
        workers.iter().map(|own| own.threads(&workers.iter().collect::<Vec<_>>())).collect()
    }

    fn on(ids: std::ops::Range<usize>) -> Cores {
        Cores { ids: ids.collect(), ..Cores::default() }
    }

    #[test]
    fn workers_divide_the_cores_that_they_share() {
        assert_eq!(threads(&[on(0..12), on(0..12), on(0..12)]), [4, 4, 4]);
        assert_eq!(threads(&[on(0..8), on(8..16), on(0..8)]), [4, 8, 4]);
        assert_eq!(threads(&[on(0..1), on(0..1)]), [1, 1]);
    }

    #[test]
    fn a_quota_caps_the_share_and_the_users_own_count_overrides_it() {
        let capped = Cores { quota: Some(4), ..on(0..64) };
        assert_eq!(threads(&[capped.clone(), Cores { asked: Some(7), ..capped }]), [2, 7]);
    }
}
