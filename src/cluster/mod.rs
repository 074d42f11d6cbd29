//! MPI, cores, signals and the mapping from ranks to devices. Nothing else names `mpi`, and nothing here knows of
//! learning.
#![allow(unsafe_code)]

mod cores;
mod ending;
mod hostfile;
mod hosts;
mod launcher;
mod link;
mod mapping;
mod placement;
mod post;
mod signals;
mod tree;
mod watch;
mod world;

pub use ending::{fail, fail_on_panic, on_failure, stop};
pub use hostfile::HostfileFormat;
pub use launcher::{host_name, is_watched};
pub use mapping::{Mapping, Slot};
pub use placement::{DeviceChoice, Needs, Placement, Request, Seat};
pub use post::Post;
pub use signals::{Interruption, on_interruption};
pub use world::{World, mpi_version};
