use serde::Deserialize;
use tch::Tensor;

use crate::compute::leaky_relu;
use crate::model::{Pass, Stage};

/// Named as in `config.json`.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Gelu,
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_fast")]
    GeluNew,
    #[serde(skip)]
    Hardswish,
    /// With a slope of a tenth.
    #[serde(skip)]
    LeakyRelu,
    Relu,
    #[serde(alias = "swish")]
    Silu,
    Tanh,
}

impl Stage for Activation {
    fn forward(&self, x: &Tensor, _: &Pass) -> Tensor {
        match self {
            Self::Gelu => x.gelu("none"),
            Self::GeluNew => x.gelu("tanh"),
            Self::Hardswish => x.hardswish(),
            Self::LeakyRelu => leaky_relu(x, 0.1),
            Self::Relu => x.relu(),
            Self::Silu => x.silu(),
            Self::Tanh => x.tanh(),
        }
    }
}
