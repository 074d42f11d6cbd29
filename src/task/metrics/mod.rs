//! Counting what a model got right, in ways that several tasks share.

pub mod confusion;
pub mod entities;
pub mod overlap;
pub mod precision;
mod tally;

pub use tally::{Metrics, Tally, ratio};
