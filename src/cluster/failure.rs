//! Ending the whole job, with one message, when any rank fails.
//!
//! Returning an error would run `MPI_Finalize`, which waits for ranks that are waiting for us. A worker tells rank 0,
//! which prints the first report that it gets and aborts, so a fault that hits every worker is still told once.

use std::sync::OnceLock;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Source};

use super::launcher::host_name;

const REPORT: mpi::Tag = 1;
/// How long a worker leaves rank 0, which may be busy, to speak for it.
const PATIENCE: Duration = Duration::from_secs(5);

/// The only thread that may call MPI, and its rank. Set while a job of several ranks runs.
static MEMBER: OnceLock<(ThreadId, usize)> = OnceLock::new();

pub(super) fn enrol(rank: usize) {
    MEMBER.get_or_init(|| (thread::current().id(), rank));
}

/// Ends every rank with status 1.
pub fn fail(message: &str) -> ! {
    let Some(&(mpi_thread, rank)) = MEMBER.get() else { exit(message) };
    let message = if rank == 0 { message.to_owned() } else { format!("rank {rank} on {}: {message}", host_name()) };
    if thread::current().id() != mpi_thread {
        exit(&message);
    }
    if rank != 0 {
        let began = Instant::now();
        mpi::request::scope(|scope| {
            let mut request = Some(SimpleCommunicator::world().process_at_rank(0).immediate_send_with_tag(
                scope,
                message.as_bytes(),
                REPORT,
            ));
            while began.elapsed() < PATIENCE {
                request = request.and_then(|request| request.test().err());
                thread::sleep(Duration::from_millis(10));
            }
            abort(&message)
        })
    }
    abort(&message)
}

/// Makes a panic, which is how libtorch's errors arrive too, end the job like any other failure.
pub fn fail_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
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
        fail(&format!("{message} ({hint})"))
    }));
}

/// On rank 0: ends the job if a worker has reported a failure.
pub(super) fn check_reports() {
    if let Some(report) = SimpleCommunicator::world().any_process().immediate_matched_probe_with_tag(REPORT) {
        use mpi::point_to_point::MatchedReceiveVec;
        abort(&String::from_utf8_lossy(&report.matched_receive_vec::<u8>().0));
    }
}

fn abort(message: &str) -> ! {
    eprintln!("error: {message}");
    SimpleCommunicator::world().abort(1)
}

fn exit(message: &str) -> ! {
    eprintln!("error: {message}");
    // SAFETY: exit handlers are skipped, because libtorch's would wait for threads that are still at work.
    unsafe { libc::_exit(1) }
}
