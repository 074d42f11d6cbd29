//! The round, on rank 0 and on workers, and the algorithms and stages that fill it in.

mod algorithms;
mod batches;
mod client;
mod cohort;
mod gradients;
mod group;
mod journal;
mod leads;
mod memory;
mod method;
mod population;
mod private;
mod probe;
mod round;
mod schedule;
mod server;
pub mod split;
pub mod stages;
mod state;
mod store;
mod worker;

pub use algorithms::{Algorithm, Guarantee, Replay, Roster, registry};
pub use client::ClientSettings;
pub use cohort::{Cohort, Member, Selection};
pub use group::{Group, Local, Rows, Step, Trained};
pub use journal::Journal;
pub use memory::Memory;
pub use method::{Diverged, Kinds, Method, MethodSettings, Traffic};
pub use population::{Clients, Population};
pub use round::{Federation, Round, Rounds};
pub use server::{ServerSettings, Weighting};
pub use state::State;
pub use store::{Held, Index, Store};
pub use worker::{Room, Worker};
