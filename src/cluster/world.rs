//! The job's ranks, and the few collective operations that they need. All ranks must make the same calls in the same
//! order. With one process, each call does nothing but hand back what it was given.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{cores, failure, launcher};

/// Long messages go in pieces: MPI counts in 32 bits, and a piece of this size is summed while it is in cache.
const PIECE_BYTES: usize = 1 << 20;
/// A waiting rank sleeps for this part of the time that it has already waited, so it is never late by more.
const LATENESS: u32 = 32;
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

pub struct World {
    /// Finalises MPI when it is dropped.
    _universe: Option<Universe>,
    rank: usize,
    size: usize,
    piece_bytes: usize,
}

impl World {
    /// Call this once, before any thread is started.
    pub fn join() -> Result<Self> {
        let piece_bytes =
            std::env::var("FEDMPI_PIECE_BYTES").ok().and_then(|bytes| bytes.parse().ok()).unwrap_or(PIECE_BYTES);
        if !launcher::is_launched() {
            return Ok(Self { _universe: None, rank: 0, size: 1, piece_bytes });
        }
        if launcher::is_bound_by_default() {
            cores::undo_binding();
        }
        let (universe, threading) =
            mpi::initialize_with_threading(Threading::Funneled).context("MPI was already started")?;
        let (rank, size) = (universe.world().rank() as usize, universe.world().size() as usize);
        failure::enrol(rank);
        ensure!(
            threading >= Threading::Funneled,
            "this MPI was built without support for threads, which libtorch needs"
        );
        Ok(Self { _universe: Some(universe), rank, size, piece_bytes })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn is_root(&self) -> bool {
        self.rank == 0
    }

    /// Gives every rank the value that `make` gives on rank 0. The others sleep meanwhile.
    pub fn share<T: Serialize + DeserializeOwned>(&self, make: impl FnOnce() -> Result<T>) -> Result<T> {
        let value = self.is_root().then(make).transpose()?;
        if self.size == 1 {
            return value.context("the only rank is rank 0");
        }
        let mut bytes = value.as_ref().map_or(Ok(Vec::new()), postcard::to_stdvec)?;
        self.meet();
        let mut length = [bytes.len() as u64];
        self.broadcast(&mut length);
        bytes.resize(length[0] as usize, 0);
        self.broadcast(&mut bytes);
        value.map_or_else(|| Ok(postcard::from_bytes(&bytes)?), Ok)
    }

    /// Gives rank 0 every rank's value, in order of rank, and the others nothing. Early ranks sleep for the late ones.
    pub fn collect<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        if self.size == 1 {
            return Ok(vec![value]);
        }
        let (mut bytes, world) = (postcard::to_stdvec(&value)?, SimpleCommunicator::world());
        // An empty vector's address is 1, which Open MPI takes for `MPI_IN_PLACE`.
        bytes.push(0);
        let (root, length) = (world.process_at_rank(0), i32::try_from(bytes.len())?);
        self.meet();
        if !self.is_root() {
            root.gather_into(&length);
            root.gather_varcount_into(&bytes[..]);
            return Ok(Vec::new());
        }
        let mut lengths = vec![0; self.size];
        root.gather_into_root(&length, &mut lengths[..]);
        let total = lengths
            .iter()
            .try_fold(0, |sum: i32, length| sum.checked_add(*length))
            .context("the ranks' reports are too long")?;
        let starts: Vec<i32> =
            lengths.iter().scan(0, |next, length| Some(std::mem::replace(next, *next + length))).collect();
        let mut all = vec![0_u8; total as usize];
        root.gather_varcount_into_root(&bytes[..], &mut PartitionMut::new(&mut all[..], &lengths[..], &starts[..]));
        starts.iter().map(|&start| Ok(postcard::from_bytes(&all[start as usize..])?)).collect()
    }

    /// Overwrites every rank's `values` with rank 0's. It spins, so it belongs right after a call that sleeps.
    pub fn broadcast<T: Equivalence>(&self, values: &mut [T]) {
        if self.size > 1 {
            let world = SimpleCommunicator::world();
            values.chunks_mut(self.piece::<T>()).for_each(|piece| world.process_at_rank(0).broadcast_into(piece));
        }
    }

    /// Overwrites rank 0's `values` with the sum of all the others'. It spins, as [`Self::broadcast`] does.
    pub fn sum_others(&self, values: &mut [f32]) {
        if self.size == 1 {
            return;
        }
        let world = SimpleCommunicator::world();
        let (root, zeros) =
            (world.process_at_rank(0), vec![0_f32; if self.is_root() { self.piece::<f32>() } else { 0 }]);
        for piece in values.chunks_mut(self.piece::<f32>()) {
            match self.is_root() {
                true => root.reduce_into_root(&zeros[..piece.len()], piece, SystemOperation::sum()),
                false => root.reduce_into(&*piece, SystemOperation::sum()),
            }
        }
    }

    fn piece<T>(&self) -> usize {
        (self.piece_bytes / size_of::<T>()).clamp(1, i32::MAX as usize)
    }

    /// A barrier that sleeps. MPI's own waiting keeps a core busy.
    fn meet(&self) {
        let (mut request, began) = (SimpleCommunicator::world().immediate_barrier(), Instant::now());
        while let Err(pending) = request.test() {
            request = pending;
            if self.is_root() {
                failure::check_reports();
            }
            std::thread::sleep((began.elapsed() / LATENESS).min(LONGEST_SLEEP));
        }
    }
}
