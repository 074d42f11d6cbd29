//! Flat parameters, optimizers, random streams and tuned kernels. Knows nothing of models or ranks.
#![allow(unsafe_code)]

mod changes;
mod dropout;
mod gpus;
mod gradient;
mod host;
mod layout;
mod libtorch;
mod matmul;
mod optimizer;
mod order;
mod pooled;
mod random;
mod replicas;
mod saved;
mod weights;

pub use changes::Changes;
pub use dropout::{Dropout, row_key};
pub use gpus::{Card, Gpus, prove_usable};
pub use gradient::{Gradient, differentiable, multiply};
pub use host::{all_finite, download, host_slice, host_values, map_file, prepare_process, upload};
pub use layout::{Layout, Param, Spec};
pub use libtorch::{add_scaled, backward};
pub use matmul::{Write, product, product_into};
pub use optimizer::{Descent, Optimizer, Rule};
pub use order::{largest_places, mean_of_sorted, rows_of, squared_distances};
pub use pooled::{LANES, pooled_convolution_backward};
pub use random::{Purpose, Seed, random_vector};
pub use replicas::{Active, Replicas};
pub use saved::write_tensors;
pub use weights::{Frozen, Plain, Weights, tracked};
