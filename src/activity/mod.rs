//! What this process is doing, for those who wait for it, and where its time has gone.

mod clock;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub use self::clock::{Phase, Times, during, restart_clock, spent};

/// The innermost comes last.
static UNDER_WAY: Mutex<Vec<Work>> = Mutex::new(Vec::new());
/// On rank 0: each other rank's latest.
static HEARD: Mutex<BTreeMap<usize, Pulse>> = Mutex::new(BTreeMap::new());

struct Work {
    what: String,
    began: Instant,
    done: usize,
    /// Over all ranks, or zero if that is not known.
    total: usize,
}

/// What a rank tells rank 0 with each heartbeat.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Pulse {
    done: usize,
    times: Times,
}

/// The work lasts until this is dropped.
#[must_use]
pub struct Doing(());

impl Drop for Doing {
    fn drop(&mut self) {
        lock(&UNDER_WAY).pop();
    }
}

pub fn begin(what: impl Into<String>, total: usize) -> Doing {
    lock(&HEARD).values_mut().for_each(|pulse| pulse.done = 0);
    lock(&UNDER_WAY).push(Work { what: what.into(), began: Instant::now(), done: 0, total });
    Doing(())
}

pub fn advance(more: usize) {
    lock(&UNDER_WAY).last_mut().into_iter().for_each(|work| work.done += more);
}

pub fn set_progress(done: usize, total: usize) {
    lock(&UNDER_WAY).last_mut().into_iter().for_each(|work| (work.done, work.total) = (done, total));
}

/// The work under way, if it has lasted this long.
pub fn describe(least: Duration) -> Option<String> {
    let others: usize = lock(&HEARD).values().map(|pulse| pulse.done).sum();
    let under_way = lock(&UNDER_WAY);
    let Work { what, began, done, total } = under_way.last().filter(|work| work.began.elapsed() >= least)?;
    let share = ((done + others) * 100).checked_div(*total).map(|percent| format!("{}% after ", percent.min(99)));
    Some(format!("{what}: {}{} s", share.unwrap_or_default(), began.elapsed().as_secs()))
}

pub fn pulse() -> Pulse {
    Pulse { done: lock(&UNDER_WAY).last().map_or(0, |work| work.done), times: spent() }
}

pub fn hear(rank: usize, pulse: Pulse) {
    lock(&HEARD).insert(rank, pulse);
}

/// As of another rank's last heartbeat.
pub fn spent_by(rank: usize) -> Times {
    lock(&HEARD).get(&rank).map(|pulse| pulse.times).unwrap_or_default()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
