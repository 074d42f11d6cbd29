//! The way into MPI, which one thread at a time may take. No call blocks, so the way is never closed for long.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use mpi::request::{Request, Scope};
use mpi::topology::SimpleCommunicator;

/// A message in flight usually lands within this time, so it is not worth sleeping for.
const SPIN: Duration = Duration::from_micros(300);
/// After that, a waiting rank sleeps for this part of the time that it has waited, so it is never late by more.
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

/// Starts an operation and sleeps until it is complete. MPI's own waiting keeps a core busy.
pub fn complete<'a, D: ?Sized + 'a, S: Scope<'a>>(start: impl FnOnce(&SimpleCommunicator) -> Request<'a, D, S>) {
    let (mut request, began) = (call(start), Instant::now());
    while let Err(pending) = call(|_| request.test()) {
        request = pending;
        match began.elapsed() {
            waited if waited < SPIN => std::thread::yield_now(),
            waited => std::thread::sleep((waited / LATENESS).min(LONGEST_SLEEP)),
        }
    }
}
