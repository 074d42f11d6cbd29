//! Ending the whole job at once, from any thread of any rank.
//!
//! Returning an error would run `MPI_Finalize`, which waits for ranks that are waiting for us. A worker that fails
//! tells rank 0, which prints the first report that it gets, so a fault that hits every worker is still told once.

use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use mpi::traits::Communicator;

use super::launcher::host_name;
use super::link;
use super::watch::Notice;
use crate::compute::InputFault;

/// How long a worker leaves rank 0 to speak for it.
const PATIENCE: Duration = Duration::from_secs(7);
/// How long a failed job may take to save what it has.
const GRACE: Duration = Duration::from_secs(4);

static SALVAGE: Mutex<Option<Box<dyn FnOnce() + Send>>> = Mutex::new(None);

/// How long rank 0 leaves other teams to save, when the job is told to stop.
const TIME_TO_SAVE: Duration = Duration::from_secs(60);
static HAS_SEVERAL_FOLDERS: AtomicBool = AtomicBool::new(false);
static ANSWERS: AtomicI32 = AtomicI32::new(0);

/// If the job fails or is stopped, `salvage` gets a few seconds on another thread before the job ends.
pub fn on_failure(salvage: impl FnOnce() + Send + 'static) {
    *SALVAGE.lock().unwrap_or_else(PoisonError::into_inner) = Some(Box::new(salvage));
}

/// Ends every rank with status 1 and one message.
pub fn fail(message: &str) -> ! {
    let Some(rank @ 1..) = link::RANK.get().copied() else { abort(message) };
    let message = format!("rank {rank} on {}: {message}", host_name());
    link::try_call(|world| std::mem::forget(Notice::Failed(message.clone()).send(world, 0)));
    thread::sleep(PATIENCE);
    abort(&message)
}

/// On rank 0: ends every rank with this status, and no message.
pub fn stop(status: i32) -> ! {
    let _only = last_word();
    let tell_all = |notice: Notice| {
        link::try_call(|world| (1..world.size()).for_each(|rank| std::mem::forget(notice.send(world, rank as usize))))
    };
    if HAS_SEVERAL_FOLDERS.load(Relaxed) {
        let (others, began) = (link::call(Communicator::size) - 1, Instant::now());
        tell_all(Notice::Save);
        while ANSWERS.load(Relaxed) < others && began.elapsed() < TIME_TO_SAVE {
            thread::sleep(Duration::from_millis(10));
        }
    }
    if link::RANK.get().is_some() {
        tell_all(Notice::Exit(status));
        // The watch keeps MPI moving meanwhile.
        thread::sleep(Duration::from_millis(300));
    }
    exit(status)
}

pub(super) fn expect_several_folders() {
    HAS_SEVERAL_FOLDERS.store(true, Relaxed);
}

pub(super) fn save_and_answer() {
    thread::spawn(|| {
        SALVAGE.lock().unwrap_or_else(PoisonError::into_inner).take().into_iter().for_each(|salvage| salvage());
        link::call(|world| std::mem::forget(Notice::Saved.send(world, 0)));
    });
}

pub(super) fn count_answer() {
    ANSWERS.fetch_add(1, Relaxed);
}

/// Rank 0 must exit first: a launcher that kills it for a worker's exit would report another status.
pub(super) fn follow(status: i32) -> ! {
    let _only = last_word();
    thread::sleep(Duration::from_secs(1));
    exit(status)
}

/// Makes a panic, which is how libtorch's errors arrive too, end the job like any other failure.
pub fn fail_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        if let Some(InputFault(message)) = panic.payload().downcast_ref() {
            fail(message);
        }
        let message = panic.payload_as_str().unwrap_or("a panic");
        log::debug!("{panic}\n{}", std::backtrace::Backtrace::force_capture());
        // libtorch appends its own stack, and tch wraps the whole in an escaped string.
        let message =
            message.split_once("Torch(\"").map_or(message, |(_, inner)| inner.split("\\n").next().unwrap_or(inner));
        let is_memory = message.contains("out of memory") || message.contains("can't allocate memory");
        let hint = match panic.location() {
            _ if is_memory => "lower `group_size`, `client.batch_size` or `data.max_length`".to_owned(),
            place => format!("this is a fault in fedmpi, at {}", place.map(ToString::to_string).unwrap_or_default()),
        };
        let place = if link::RANK.get().is_none_or(|&rank| rank == 0) {
            format!("rank 0 on {}: ", host_name())
        } else {
            String::new()
        };
        fail(&format!("{place}{message} ({hint})"))
    }));
}

pub(super) fn abort(message: &str) -> ! {
    let _only = last_word();
    // In one write, or the launcher's own words can land within the line.
    drop(std::io::stderr().write_all(format!("error: {message}\n").as_bytes()));
    if let Some(salvage) = SALVAGE.lock().unwrap_or_else(PoisonError::into_inner).take() {
        let (finish, is_finished) = mpsc::channel();
        drop(thread::Builder::new().spawn(move || {
            salvage();
            finish.send(())
        }));
        _ = is_finished.recv_timeout(GRACE);
    }
    if link::RANK.get().is_some() {
        link::try_call(|world| world.abort(1));
    }
    exit(1)
}

/// Of threads that end the process at the same time, all but the first wait here.
fn last_word() -> MutexGuard<'static, ()> {
    static ENDING: Mutex<()> = Mutex::new(());
    ENDING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn exit(status: i32) -> ! {
    // SAFETY: exit handlers are skipped, because libtorch's would wait for threads that are still at work.
    unsafe { libc::_exit(status) }
}
