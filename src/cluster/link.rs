//! The way into MPI, which one thread at a time may take. No call blocks, so the way is never closed for long.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use mpi::point_to_point::Status;
use mpi::request::{Request, Scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::CommunicatorCollectives;

/// MPI moves a message only while both ends call it, so ranks that have met do not sleep unless one of them stalls.
const STALL: Duration = Duration::from_secs(1);
/// A waiting rank sleeps for this part of the time that it has waited, so it is never late by more.
const LATENESS: u32 = 32;
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

static TURN: Mutex<()> = Mutex::new(());
/// This process's rank, once it is one of several.
pub static RANK: OnceLock<usize> = OnceLock::new();

pub fn call<T>(call: impl FnOnce(&SimpleCommunicator) -> T) -> T {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    call(&SimpleCommunicator::world())
}

/// For a thread that is failing, and so may be inside a call already. It gives up after a second.
pub fn try_call(call: impl FnOnce(&SimpleCommunicator)) {
    for _ in 0..1000 {
        if let Ok(_turn) = TURN.try_lock() {
            return call(&SimpleCommunicator::world());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Sleeps until every rank has come here. MPI's own waiting would keep a core busy.
pub fn meet() {
    wait(call(CommunicatorCollectives::immediate_barrier), Duration::ZERO);
}

/// Starts an operation among ranks that have just met, and drives it to its end.
pub fn complete<'a, D: ?Sized + 'a, S: Scope<'a>>(start: impl FnOnce(&SimpleCommunicator) -> Request<'a, D, S>) {
    wait(call(start), STALL);
}

/// As [`complete`], where the other rank may be busy for long.
pub fn complete_when_met<'a, D: ?Sized + 'a, S: Scope<'a>>(
    start: impl FnOnce(&SimpleCommunicator) -> Request<'a, D, S>,
) -> Status {
    wait(call(start), Duration::ZERO)
}

fn wait<'a, D: ?Sized + 'a, S: Scope<'a>>(mut request: Request<'a, D, S>, without_sleep: Duration) -> Status {
    let began = Instant::now();
    loop {
        request = match call(|_| request.test()) {
            Ok(status) => return status,
            Err(pending) => pending,
        };
        match began.elapsed() {
            waited if waited < without_sleep => std::thread::yield_now(),
            waited => std::thread::sleep((waited / LATENESS).min(LONGEST_SLEEP)),
        }
    }
}
