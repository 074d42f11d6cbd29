//! The stages that an uplink passes, whatever the algorithm. They see vectors, and know nothing of models.
//!
//! On the client: an attacker's forgery, compression, then clipping. On the server: the forgery of attackers that
//! collude, the aggregator, then noise.

mod accountant;
pub mod aggregators;
pub mod attacks;
mod compression;
mod privacy;

pub use compression::Compression;
pub use privacy::{Privacy, PrivacySettings};
