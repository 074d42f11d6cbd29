//! The time of one thread, by what it went on.

use std::sync::Mutex;
use std::thread::{self, ThreadId};
use std::time::Instant;

use super::{HEARD, lock};

static CLOCK: Mutex<Option<Clock>> = Mutex::new(None);

#[derive(Clone, Copy)]
pub enum Phase {
    Training,
    Evaluation,
    Aggregation,
    Communication,
    Waiting,
    Other,
}

impl Phase {
    pub const NAMES: [&str; 6] =
        ["training", "evaluation", "aggregation", "communication", "waiting", "loading and saving"];
}

/// Seconds, by phase.
pub type Times = [f64; Phase::NAMES.len()];

struct Clock {
    thread: ThreadId,
    phase: Phase,
    since: Instant,
    times: Times,
}

/// From now on, the calling thread's time counts.
pub fn restart_clock() {
    lock(&HEARD).clear();
    *lock(&CLOCK) = Some(Clock {
        thread: thread::current().id(),
        phase: Phase::Other,
        since: Instant::now(),
        times: Times::default(),
    });
}

/// A phase within another takes its time from that one.
pub fn during<T>(phase: Phase, work: impl FnOnce() -> T) -> T {
    let (outer, result) = (switch(phase), work());
    outer.and_then(switch);
    result
}

pub fn spent() -> Times {
    lock(&CLOCK).as_mut().map(Clock::read).unwrap_or_default()
}

fn switch(phase: Phase) -> Option<Phase> {
    let mut clock = lock(&CLOCK);
    let clock = clock.as_mut().filter(|clock| clock.thread == thread::current().id())?;
    clock.read();
    Some(std::mem::replace(&mut clock.phase, phase))
}

impl Clock {
    fn read(&mut self) -> Times {
        self.times[self.phase as usize] += std::mem::replace(&mut self.since, Instant::now()).elapsed().as_secs_f64();
        self.times
    }
}
