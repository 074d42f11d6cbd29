//! MPI, cores and the mapping from ranks to devices. Nothing else names `mpi`, and nothing here knows of learning.
#![allow(unsafe_code)]

mod cores;
mod failure;
mod launcher;
mod mapping;
mod placement;
mod world;

pub use failure::{fail, fail_on_panic};
pub use launcher::is_watched;
pub use mapping::{Mapping, Slot};
pub use placement::{DeviceChoice, Placement, Request, Seat};
pub use world::World;
