//! The small image models of the federated-learning literature. Layers are numbered as in an `nn.Sequential`.

use anyhow::{Result, ensure};

use super::Network;
use crate::model::builder::{Builder, Size};
use crate::model::layers::{Activation, Convolution, Flatten, Linear, PooledConvolution};
use crate::model::origin::Origin;
use crate::model::pass::Stages;
use crate::settings::Fraction;

/// The "2NN" of McMahan et al. (2017).
pub fn mlp(builder: &mut Builder, shape: [i64; 3], classes: i64) -> Result<Network> {
    let body: Stages = vec![
        Box::new(Flatten),
        Box::new(linear(builder, "1", shape.iter().product(), 200)),
        Box::new(Activation::Relu),
        Box::new(linear(builder, "3", 200, 200)),
        Box::new(Activation::Relu),
    ];
    Ok(Network { body, head: vec![Box::new(builder.plain_linear("5", Size::new(200, classes), true))] })
}

/// The two-convolution network of Reddi et al. (2021).
pub fn cnn(builder: &mut Builder, [channels, height, width]: [i64; 3], classes: i64) -> Result<Network> {
    ensure!(height.min(width) >= 6, "cnn needs images of at least 6x6, and these are {width}x{height}");
    builder.reads((channels + 32 + 64) * height * width / 2);
    let body: Stages = vec![
        Box::new(convolution(builder, "0", channels, 32)),
        Box::new(Activation::Relu),
        Box::new(PooledConvolution(convolution(builder, "2", 32, 64))),
        // ReLU commutes with the pool, and has a quarter of the values after it.
        Box::new(Activation::Relu),
        Box::new(Flatten),
        Box::new(builder.dropout(Fraction(0.25))),
        Box::new(linear(builder, "7", 64 * ((height - 4) / 2) * ((width - 4) / 2), 128)),
        Box::new(Activation::Relu),
        Box::new(builder.dropout(Fraction(0.5))),
    ];
    Ok(Network { body, head: vec![Box::new(builder.plain_linear("10", Size::new(128, classes), true))] })
}

fn linear(builder: &mut Builder, name: &str, inputs: i64, outputs: i64) -> Linear {
    builder.plain_linear(name, Size::new(inputs, outputs), false)
}

fn convolution(builder: &mut Builder, name: &str, inputs: i64, outputs: i64) -> Convolution {
    let origin = Origin::Uniform { inputs: inputs * 3 * 3 };
    Convolution {
        weight: builder.drawn(format!("{name}.weight"), &[outputs, inputs, 3, 3], origin.clone()),
        bias: builder.drawn(format!("{name}.bias"), &[outputs], origin),
    }
}
