//! A thread on each rank that stays in touch with rank 0, however busy the rank itself is.
//!
//! It sends heartbeats and passes signals on, and on rank 0 it hears of failures. Rank 0 watches every worker, and
//! rank 1 watches rank 0.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use mpi::point_to_point::MatchedReceiveVec;
use mpi::request::{Request, StaticScope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Source};
use serde::{Deserialize, Serialize};

use super::{ending, link, signals};
use crate::activity::{self, Pulse};

const TICK: Duration = Duration::from_millis(100);
const BEATS_IN_A_LIMIT: u32 = 10;
const TAG: mpi::Tag = 1;

#[derive(Serialize, Deserialize)]
pub enum Notice {
    Alive(Pulse),
    Signalled(i32),
    Failed(String),
    /// To a rank that may hold a run folder of its own, and its answer.
    Save,
    Saved,
    Exit(i32),
    /// The sender's last notice, so that none is in flight when MPI is finalised.
    Leaving,
}

/// A notice on its way. It must be tested to completion or forgotten, never dropped.
pub type Sending = Request<'static, [u8], StaticScope>;

impl Notice {
    pub fn send(&self, world: &SimpleCommunicator, rank: usize) -> Sending {
        // The bytes must outlive a send that may never complete. Heartbeats leave under a megabyte a day.
        let bytes: &'static [u8] = postcard::to_stdvec(self).expect("a notice has a form in bytes").leak();
        world.process_at_rank(rank as i32).immediate_send_with_tag(StaticScope, bytes, TAG)
    }

    fn receive(world: &SimpleCommunicator) -> Option<(usize, Self)> {
        let (bytes, status) = world.any_process().immediate_matched_probe_with_tag(TAG)?.matched_receive_vec::<u8>();
        Some((status.source_rank() as usize, postcard::from_bytes(&bytes).expect("all ranks run one program")))
    }
}

/// Dropping it takes leave of the other ranks, and waits for them to do the same.
pub struct Watch(Option<(Sender<()>, JoinHandle<()>)>);

impl Watch {
    /// `hosts` names the host of each rank that this one watches. One that is silent for `limit` ends the job.
    pub fn start(rank: usize, hosts: BTreeMap<usize, String>, limit: Duration) -> Self {
        let (leave, is_leaving) = mpsc::channel();
        let watch = move || {
            let watcher = usize::from(rank == 0);
            // Silence is counted in ticks, not by the clock, so that a job that is suspended as a whole goes on.
            let (mut silences, most) =
                (BTreeMap::from_iter(hosts.keys().map(|&rank| (rank, 0))), limit.div_duration_f64(TICK) as u32);
            let (mut sending, mut has_signalled, mut has_left) = (None::<Sending>, rank == 0, false);
            for tick in 0_u32.. {
                let must_leave = has_left || is_leaving.recv_timeout(TICK) == Err(RecvTimeoutError::Disconnected);
                while let Some((from, notice)) = link::call(Notice::receive) {
                    silences.entry(from).and_modify(|silence| *silence = 0);
                    match notice {
                        Notice::Alive(pulse)
                            if link::team_size().is_none_or(|size| (1..size).contains(&from)) && rank == 0 =>
                        {
                            activity::hear(from, pulse)
                        }
                        Notice::Alive(_) => {}
                        Notice::Save => ending::save_and_answer(),
                        Notice::Saved => ending::count_answer(),
                        Notice::Signalled(signal) => signals::record(signal),
                        Notice::Failed(message) => ending::abort(&message),
                        Notice::Exit(status) => ending::follow(status),
                        Notice::Leaving => drop(silences.remove(&from)),
                    }
                }
                sending = sending.and_then(|sending| link::call(|_| sending.test().err()));
                if sending.is_none() {
                    let notice = match signals::received() {
                        _ if has_left && silences.is_empty() => return,
                        _ if has_left => None,
                        _ if must_leave => Some(Notice::Leaving),
                        Some(signal) if !std::mem::replace(&mut has_signalled, true) => Some(Notice::Signalled(signal)),
                        _ => tick
                            .is_multiple_of((most / BEATS_IN_A_LIMIT).max(1))
                            .then(|| Notice::Alive(activity::pulse())),
                    };
                    has_left = must_leave;
                    sending = notice.map(|notice| link::call(|world| notice.send(world, watcher)));
                }
                if must_leave {
                    thread::sleep(TICK / 10);
                }
                for (rank, silence) in &mut silences {
                    *silence += u32::from(!must_leave || tick % 10 == 0);
                    if *silence > most {
                        let (host, seconds) = (&hosts[rank], limit.as_secs());
                        ending::abort(&format!(
                            "rank {rank} on {host} has been silent for {seconds} s; it or its host is frozen, dead or cut off"
                        ));
                    }
                }
            }
        };
        Self(Some((leave, thread::spawn(watch))))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some((leave, thread)) = self.0.take() {
            drop(leave);
            drop(thread.join());
        }
    }
}
