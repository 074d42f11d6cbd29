//! The round, on rank 0 and on workers, and the algorithms that fill it in.

mod algorithms;
mod batches;
mod client;
mod cohort;
mod memory;
mod round;
mod worker;

pub use algorithms::{Algorithm, Traffic, registry};
pub use client::ClientSettings;
pub use cohort::Population;
pub use memory::Memory;
pub use round::{Federation, Round};
pub use worker::{Group, Worker};
