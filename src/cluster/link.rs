//! The way into MPI, which one thread at a time may take. No call blocks, so the way is never closed for long.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use mpi::point_to_point::Status;
use mpi::request::{Request, Scope};
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator, CommunicatorCollectives};

use crate::activity::{Phase, during};

/// MPI moves a message only while both ends call it, so ranks that have met do not sleep unless one of them stalls.
const STALL: Duration = Duration::from_secs(1);
/// A waiting rank sleeps for this part of the time that it has waited, so it is never late by more.
const LATENESS: u32 = 32;
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// With this process's team, while the job is divided into such.
static TURN: Mutex<Option<Team>> = Mutex::new(None);
/// This process's rank in the whole job, once it is one of several.
pub static RANK: OnceLock<usize> = OnceLock::new();

struct Team(SimpleCommunicator);

// SAFETY: it is only a handle, and only the thread whose turn it is uses it.
unsafe impl Send for Team {}

/// Among all ranks of the job.
pub fn call<T>(call: impl FnOnce(&SimpleCommunicator) -> T) -> T {
    let _turn = turn();
    call(&SimpleCommunicator::world())
}

pub fn call_in_team<T>(call: impl FnOnce(&SimpleCommunicator) -> T) -> T {
    call(turn().as_ref().map_or(&SimpleCommunicator::world(), |Team(team)| team))
}

/// All ranks call this, having met. Until [`disband`], transfers are among those that gave the same number.
pub fn form_team(number: usize) {
    let mut turn = turn();
    *turn = SimpleCommunicator::world().split_by_color(Color::with_value(number as i32)).map(Team);
}

pub fn disband() {
    *turn() = None;
}

pub fn team_size() -> Option<usize> {
    turn().as_ref().map(|Team(team)| team.size() as usize)
}

fn turn() -> MutexGuard<'static, Option<Team>> {
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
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
    during(Phase::Waiting, || wait(call_in_team(CommunicatorCollectives::immediate_barrier), Duration::ZERO));
}

/// Starts an operation among ranks that have just met, and drives it to its end.
pub fn complete<'a, D: ?Sized + 'a, S: Scope<'a>>(start: impl FnOnce(&SimpleCommunicator) -> Request<'a, D, S>) {
    during(Phase::Communication, || wait(call_in_team(start), STALL));
}

/// As [`complete`], where the other rank may be busy for long.
pub fn complete_when_met<'a, D: ?Sized + 'a, S: Scope<'a>>(
    start: impl FnOnce(&SimpleCommunicator) -> Request<'a, D, S>,
) -> Status {
    during(Phase::Waiting, || wait(call_in_team(start), Duration::ZERO))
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
