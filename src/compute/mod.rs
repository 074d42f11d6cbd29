//! Flat parameters, optimizers, random streams and tuned kernels. Knows nothing of models or ranks.
#![allow(unsafe_code)]

mod attention;
mod calls;
mod changes;
mod convolution;
mod directions;
mod dropout;
mod entropy;
mod fused;
mod gpus;
mod gradient;
mod host;
mod lanes;
mod layout;
mod libtorch;
mod mapped;
mod matmul;
mod optimizer;
mod order;
mod point;
mod precision;
mod quantised;
mod random;
mod recall;
mod replicas;
mod saved;
mod script;
mod weights;

pub use attention::{Scope, attend};
pub use calls::{Calls, count_calls};
pub use changes::Changes;
pub use convolution::{Convolver, Sweep};
pub use directions::Direction;
pub use dropout::{Dropout, row_key};
pub use entropy::cross_entropy;
pub use fused::{gated_silu, rms_norm, turn_pairs};
pub use gpus::{Card, Gpus, load_gpu_support, prove_usable};
pub use gradient::{Gradient, differentiable, multiply};
pub use host::{
    all_finite, download, has_own_kernels, host_bytes, host_bytes_mut, host_slice, host_values, prepare_process, upload,
};
pub use layout::{Layout, Param, Spec};
pub use libtorch::{add_scaled, backward, keep_freed_memory, leaky_relu, libtorch_version};
pub use mapped::{map_file, map_tensor, map_whole, memory_file};
pub use matmul::{Write, product, product_into};
pub use optimizer::{Descent, Optimizer, Rule, squared_norms};
pub use order::{largest_places, mean_of_sorted, rows_of, squared_distances};
pub use point::{Inertia, Point, Shift, Stride};
pub use precision::{LossScale, Precision};
pub use quantised::{BLOCK, Quantisation, Quantised};
pub use random::{Purpose, Seed, random_vector};
pub use recall::attend_to_cached;
pub use replicas::{Active, Replicas};
pub use saved::{kind_of, read_tensor, write_tensors};
pub use script::Script;
pub use weights::{Frozen, Kept, Plain, Usage, Weight, Weights, tracked};

/// What a panic within a pass carries when the fault is in the user's module or image, and not in fedmpi.
pub struct InputFault(pub String);
