//! The job's ranks, and the few collective operations that they need. All ranks must make the same calls in the same
//! order. With one process, each call does nothing but hand back what it was given.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::request::scope;
use mpi::traits::{Communicator, Destination, Equivalence, Root, Source};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::link::{self, complete};
use super::post::Post;
use super::tree::Branch;
use super::watch::Watch;
use super::{cores, ending, launcher, signals};

/// Long messages go in pieces: MPI counts in 32 bits, and a piece of this size is summed while it is in cache.
const PIECE_BYTES: usize = 1 << 20;
/// The watch has another.
const TAG: mpi::Tag = 0;

pub struct World {
    /// Dropped in this order: the watch ends, and then MPI is finalised.
    watch: Option<Watch>,
    universe: Option<Universe>,
    rank: usize,
    piece_bytes: usize,
    /// Each rank's.
    pub(super) hosts: Vec<String>,
    branch: Branch,
}

impl World {
    /// Call this once, before any thread is started. A rank that is silent for `silence_limit` ends the job.
    pub fn join(silence_limit: Duration) -> Result<Self> {
        signals::catch()?;
        let piece_bytes =
            std::env::var("FEDMPI_PIECE_BYTES").ok().and_then(|bytes| bytes.parse().ok()).unwrap_or(PIECE_BYTES);
        // After an error, MPI must not be finalised: that would wait for the other ranks.
        let mut world = std::mem::ManuallyDrop::new(Self::of(0, vec![launcher::host_name()], piece_bytes));
        if launcher::is_launched() {
            world.start_mpi(silence_limit)?;
        }
        Ok(std::mem::ManuallyDrop::into_inner(world))
    }

    /// For a command that has no use for other ranks.
    pub fn alone() -> Result<Self> {
        if let Some((rank, size @ 2..)) = launcher::intended_place() {
            leave_the_word_to_rank_zero(rank);
            bail!("this command is one process, and the launcher started {size}; run it without the launcher");
        }
        Ok(Self::of(0, vec![launcher::host_name()], PIECE_BYTES))
    }

    fn of(rank: usize, hosts: Vec<String>, piece_bytes: usize) -> Self {
        Self { watch: None, universe: None, rank, piece_bytes, branch: Branch::of(rank, &hosts), hosts }
    }

    fn start_mpi(&mut self, silence_limit: Duration) -> Result<()> {
        if launcher::is_bound_by_default() {
            cores::undo_binding();
        }
        let (universe, threading) =
            mpi::initialize_with_threading(Threading::Serialized).context("MPI was already started")?;
        self.rank = universe.world().rank() as usize;
        self.hosts = vec![String::new(); universe.world().size() as usize];
        self.universe = Some(universe);
        if self.size() == 1 {
            return refuse_separate_worlds();
        }
        link::RANK.get_or_init(|| self.rank);
        ensure!(threading >= Threading::Serialized, "this MPI was built without support for threads; load another");

        self.hosts = self.tell_all(launcher::host_name())?;
        self.branch = Branch::of(self.rank, &self.hosts);
        // Rank 0 watches the others, and rank 1 watches it.
        let is_watched =
            |&(rank, _): &(usize, String)| if self.is_root() { rank > 0 } else { (self.rank, rank) == (1, 0) };
        let watched: BTreeMap<usize, String> = self.hosts.iter().cloned().enumerate().filter(is_watched).collect();
        self.watch = Some(Watch::start(self.rank, watched, silence_limit));
        Ok(())
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.hosts.len()
    }

    pub fn is_root(&self) -> bool {
        self.rank == 0
    }

    /// Divides the ranks into teams of `size` in a row, and has each do `work` as a world of its own, with the team's
    /// number. Ranks that are left over do nothing.
    pub fn in_teams(&self, size: usize, work: impl FnOnce(&Self, usize) -> Result<()>) -> Result<()> {
        let (number, is_divided) = (self.rank / size, size < self.size());
        if is_divided {
            link::meet();
            link::form_team(number);
            ending::expect_several_folders();
        }
        if number < self.size() / size {
            work(&Self::of(self.rank % size, self.hosts[number * size..][..size].to_vec(), self.piece_bytes), number)?;
        }
        link::disband();
        self.collect(()).map(drop)
    }

    /// Gives every rank the value that `make` gives on rank 0.
    pub fn share<T: Serialize + DeserializeOwned>(&self, make: impl FnOnce() -> Result<T>) -> Result<T> {
        let value = self.is_root().then(make).transpose()?;
        if self.size() == 1 {
            return value.context("the only rank is rank 0");
        }
        let mut bytes = value.as_ref().map_or(Ok(Vec::new()), postcard::to_stdvec)?;
        link::meet();
        let mut length = [bytes.len() as u64];
        self.announce(&mut length);
        bytes.resize(length[0] as usize, 0);
        self.announce(&mut bytes);
        value.map_or_else(|| Ok(postcard::from_bytes(&bytes)?), Ok)
    }

    /// Gives rank 0 every rank's value, in order of rank, and the others nothing.
    pub fn collect<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        if self.size() == 1 {
            return Ok(vec![value]);
        }
        let mut bytes = postcard::to_stdvec(&value)?;
        // An empty vector's address is 1, which Open MPI takes for `MPI_IN_PLACE`.
        bytes.push(0);
        let (bytes, length) = (&bytes[..], &i32::try_from(bytes.len())?);
        link::meet();
        if !self.is_root() {
            scope(|scope| complete(|world| world.process_at_rank(0).immediate_gather_into(scope, length)));
            scope(|scope| complete(|world| world.process_at_rank(0).immediate_gather_varcount_into(scope, bytes)));
            return Ok(Vec::new());
        }
        let mut lengths = vec![0; self.size()];
        scope(|scope| {
            complete(|world| world.process_at_rank(0).immediate_gather_into_root(scope, length, &mut lengths[..]))
        });
        let total = lengths
            .iter()
            .try_fold(0, |sum: i32, length| sum.checked_add(*length))
            .context("the ranks' reports are too long")?;
        let starts: Vec<i32> =
            lengths.iter().scan(0, |next, length| Some(std::mem::replace(next, *next + length))).collect();
        let mut all = vec![0_u8; total as usize];
        let mut parts = PartitionMut::new(&mut all[..], &lengths[..], &starts[..]);
        scope(|scope| {
            complete(|world| world.process_at_rank(0).immediate_gather_varcount_into_root(scope, bytes, &mut parts))
        });
        starts.iter().map(|&start| Ok(postcard::from_bytes(&all[start as usize..])?)).collect()
    }

    /// `None` for a process on its own.
    pub fn post(&self) -> Option<Post> {
        // A piece waits for its sender's thread to wake, so these are longer than a collective's.
        (self.size() > 1).then(|| Post::open(self.piece::<u8>().saturating_mul(64).min(i32::MAX as usize)))
    }

    pub(super) fn tell_all<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        let all = self.collect(value)?;
        self.share(|| Ok(all))
    }

    /// Overwrites every rank's `values` with rank 0's. It does not sleep, so it belongs right after [`Self::share`].
    pub fn broadcast<T: Equivalence>(&self, values: &mut [T]) {
        let Branch { parent, children } = &self.branch;
        for piece in values.chunks_mut(self.piece::<T>()) {
            parent.inspect(|&parent| receive(parent, piece));
            send(children, piece);
        }
    }

    /// As [`Self::broadcast`] through MPI's own, which needs no hosts' names and suits short messages.
    fn announce<T: Equivalence>(&self, values: &mut [T]) {
        for piece in values.chunks_mut(self.piece::<T>()).filter(|_| self.size() > 1) {
            scope(|scope| complete(|world| world.process_at_rank(0).immediate_broadcast_into(scope, piece)));
        }
    }

    /// Overwrites rank 0's `values` with the sum of all the others'. It belongs right after [`Self::collect`].
    pub fn sum_others(&self, values: &mut [f32]) {
        let zeros = vec![0_f32; if self.is_root() { self.piece::<f32>() } else { 0 }];
        for piece in values.chunks_mut(self.piece::<f32>()).filter(|_| self.size() > 1) {
            let sum = SystemOperation::sum();
            if self.is_root() {
                let zeros = &zeros[..piece.len()];
                scope(|scope| {
                    complete(|world| world.process_at_rank(0).immediate_reduce_into_root(scope, zeros, piece, sum))
                });
            } else {
                scope(|scope| complete(|world| world.process_at_rank(0).immediate_reduce_into(scope, &*piece, sum)));
            }
        }
    }

    /// Overwrites rank 0's `values` with those of rank `sender`. Only those two call it, right after [`Self::collect`].
    pub fn hand_over(&self, sender: usize, values: &mut [f32]) {
        for piece in values.chunks_mut(self.piece::<f32>()) {
            if self.is_root() { receive(sender, piece) } else { send(&[0], piece) }
        }
    }

    fn piece<T>(&self) -> usize {
        (self.piece_bytes / size_of::<T>()).clamp(1, i32::MAX as usize)
    }
}

fn receive<T: Equivalence>(sender: usize, piece: &mut [T]) {
    scope(|scope| {
        complete(|world| world.process_at_rank(sender as i32).immediate_receive_into_with_tag(scope, piece, TAG))
    });
}

/// To all of them at the same time.
fn send<T: Equivalence>(receivers: &[usize], piece: &[T]) {
    let Some((&first, others)) = receivers.split_first() else { return };
    scope(|scope| {
        let request =
            link::call_in_team(|world| world.process_at_rank(first as i32).immediate_send_with_tag(scope, piece, TAG));
        send(others, piece);
        complete(|_| request);
    });
}

/// Each of such worlds would run the whole experiment, into the same folder.
fn refuse_separate_worlds() -> Result<()> {
    let Some((rank, size @ 2..)) = launcher::intended_place() else { return Ok(()) };
    leave_the_word_to_rank_zero(rank);
    let library = mpi_version();
    bail!(
        "the launcher started {size} processes, but MPI sees each one alone; \
         use the mpirun of the MPI that fedmpi was built with ({library}), or srun with a fitting --mpi"
    )
}

pub fn mpi_version() -> String {
    let version = mpi::environment::library_version().unwrap_or_default();
    version.split([',', '\n', '\0']).next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}

fn leave_the_word_to_rank_zero(rank: usize) {
    if rank > 0 {
        std::thread::sleep(Duration::from_secs(3));
        ending::exit(1);
    }
}
