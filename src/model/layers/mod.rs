//! The layers that all architectures share. They alone know about groups.

mod activation;
mod attention;
mod block;
mod buckets;
mod embedding;
mod image;
mod image_norm;
mod linear;
mod lstm;
mod norm;
mod plan;
mod rotary;

pub use activation::Activation;
pub use attention::{Attention, Projections};
pub use block::{Block, FeedForward, NormOrder, Residual, Site};
pub use embedding::{Embedding, Table};
pub use image::{Convolution, Flatten, MaxPool, MeanPool, doubled, joined};
pub use image_norm::{ImageNorm, Over};
pub use linear::{Addition, ChosenOutputs, Linear, LowRank, Orientation};
pub use lstm::Lstm;
pub use norm::Norm;
pub use plan::{Plan, Span};
pub use rotary::{Angles, RopeSettings, Rotary};
