//! Requests to stop: signals, and the approach of a time limit.

use std::fmt;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};

/// `EX_TEMPFAIL`: the job saved its work, and should be started again.
const REQUEUE: i32 = 75;
/// A job stops when a tenth of its time is left, or this much if that is less.
const LONGEST_MARGIN: Duration = Duration::from_secs(120);

/// The first signal that this rank got or, on rank 0, that any rank got. Zero for none.
static RECEIVED: AtomicI32 = AtomicI32::new(0);

/// Why a job should stop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interruption {
    Signal(i32),
    TimeLimit,
}

impl Interruption {
    /// The exit status once the work is saved. A job that was told to end for good is not requeued.
    pub fn status(self) -> i32 {
        match self {
            Self::TimeLimit | Self::Signal(SIGUSR1) => REQUEUE,
            Self::Signal(signal) => 128 + signal,
        }
    }

    pub fn requeues(self) -> bool {
        self.status() == REQUEUE
    }
}

impl fmt::Display for Interruption {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match *self {
            Self::TimeLimit => "the time limit",
            Self::Signal(signal) => signal_hook::low_level::signal_name(signal).unwrap_or("a signal"),
        })
    }
}

/// Every rank needs this, because launchers pass signals on to all of them.
pub(super) fn catch() -> Result<()> {
    for signal in [SIGUSR1, SIGUSR2, SIGTERM, SIGINT, SIGHUP]
        .into_iter()
        .filter(|&signal| signal != SIGHUP || !is_ignored(signal))
    {
        // SAFETY: the handler only touches an atomic, and ends the process at a second Ctrl-C.
        unsafe {
            signal_hook::low_level::register(signal, move || {
                if signal == SIGINT && received() == Some(SIGINT) {
                    libc::_exit(128 + SIGINT);
                }
                record(signal);
            })?
        };
    }
    Ok(())
}

/// As under `nohup`.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: with no new action, the call only fills in the present one.
    unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut present) == 0 && present.sa_sigaction == libc::SIG_IGN
    }
}

pub(super) fn record(signal: i32) {
    _ = RECEIVED.compare_exchange(0, signal, Ordering::Relaxed, Ordering::Relaxed);
}

pub(super) fn received() -> Option<i32> {
    Some(RECEIVED.load(Ordering::Relaxed)).filter(|&signal| signal != 0)
}

/// On rank 0: calls `handle` on another thread when the job should stop, whatever this one is doing then.
/// The job may run for `time_limit` from now, and no longer than SLURM says.
pub fn on_interruption(time_limit: Option<Duration>, handle: impl FnOnce(Interruption) + Send + 'static) {
    let limit = time_limit.into_iter().chain(super::launcher::time_left()).min();
    let (began, allowed) = (Instant::now(), limit.map(|limit| limit - (limit / 10).min(LONGEST_MARGIN)));
    std::thread::spawn(move || {
        loop {
            let is_late = allowed.is_some_and(|allowed| began.elapsed() >= allowed);
            match received().map(Interruption::Signal).or(is_late.then_some(Interruption::TimeLimit)) {
                Some(interruption) => return handle(interruption),
                None => std::thread::sleep(Duration::from_millis(50)),
            }
        }
    });
}
