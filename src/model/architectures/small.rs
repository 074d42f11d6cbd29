//! The small image models of the federated-learning literature. Layers are numbered as in an `nn.Sequential`.

use anyhow::{Result, ensure};

use super::Network;
use crate::compute::Sweep;
use crate::model::builder::{Builder, Size};
use crate::model::layers::{Activation, Convolution, Flatten, Linear};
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
pub fn cnn(builder: &mut Builder, shape @ [channels, height, width]: [i64; 3], classes: i64) -> Result<Network> {
    require_side("cnn", 6, shape)?;
    builder.reads((channels + 32 + 64) * height * width / 2);
    let body: Stages = vec![
        Box::new(convolution(builder, "0", [channels, 32], 3, 0)),
        Box::new(Activation::Relu),
        Box::new(pooled(convolution(builder, "2", [32, 64], 3, 0))),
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

/// DeComFL's model for MNIST.
pub fn cnn_mnist(builder: &mut Builder, shape @ [channels, height, width]: [i64; 3], classes: i64) -> Result<Network> {
    require_side("cnn_mnist", 4, shape)?;
    builder.reads((channels + 16 + 8) * height * width / 2);
    let body: Stages = vec![
        Box::new(pooled(convolution(builder, "0", [channels, 16], 5, 2))),
        Box::new(Activation::Relu),
        Box::new(pooled(convolution(builder, "3", [16, 32], 5, 2))),
        Box::new(Activation::Relu),
        Box::new(Flatten),
    ];
    let size = Size::new(32 * (height / 4) * (width / 4), classes);
    Ok(Network { body, head: vec![Box::new(builder.plain_linear("7", size, true))] })
}

/// DeComFL's model for Fashion-MNIST: [`cnn`] without dropout.
pub fn cnn_fashion(
    builder: &mut Builder,
    shape @ [channels, height, width]: [i64; 3],
    classes: i64,
) -> Result<Network> {
    require_side("cnn_fashion", 6, shape)?;
    builder.reads((channels + 32 + 64) * height * width / 2);
    let body: Stages = vec![
        Box::new(convolution(builder, "0", [channels, 32], 3, 0)),
        Box::new(Activation::Relu),
        Box::new(pooled(convolution(builder, "2", [32, 64], 3, 0))),
        Box::new(Activation::Relu),
        Box::new(Flatten),
        Box::new(linear(builder, "6", 64 * ((height - 4) / 2) * ((width - 4) / 2), 128)),
        Box::new(Activation::Relu),
    ];
    Ok(Network { body, head: vec![Box::new(builder.plain_linear("8", Size::new(128, classes), true))] })
}

/// LeNet-5 (LeCun et al., 1998), with ReLU and max-pools.
pub fn lenet(builder: &mut Builder, shape @ [channels, height, width]: [i64; 3], classes: i64) -> Result<Network> {
    require_side("lenet", 16, shape)?;
    builder.reads((channels + 6 + 2) * height * width / 2);
    let left = |side: i64| ((side - 4) / 2 - 4) / 2;
    let body: Stages = vec![
        Box::new(pooled(convolution(builder, "0", [channels, 6], 5, 0))),
        Box::new(Activation::Relu),
        Box::new(pooled(convolution(builder, "3", [6, 16], 5, 0))),
        Box::new(Activation::Relu),
        Box::new(Flatten),
        Box::new(linear(builder, "7", 16 * left(height) * left(width), 120)),
        Box::new(Activation::Relu),
        Box::new(linear(builder, "9", 120, 84)),
        Box::new(Activation::Relu),
    ];
    Ok(Network { body, head: vec![Box::new(builder.plain_linear("11", Size::new(84, classes), true))] })
}

fn linear(builder: &mut Builder, name: &str, inputs: i64, outputs: i64) -> Linear {
    builder.plain_linear(name, Size::new(inputs, outputs), false)
}

fn convolution(builder: &mut Builder, name: &str, [inputs, outputs]: [i64; 2], side: i64, padding: i64) -> Convolution {
    let origin = Origin::Uniform { inputs: inputs * side * side };
    Convolution {
        weight: builder.drawn(format!("{name}.weight"), &[outputs, inputs, side, side], origin.clone()),
        bias: Some(builder.drawn(format!("{name}.bias"), &[outputs], origin)),
        sweep: Sweep { stride: 1, padding, pools: false },
    }
}

/// With a max-pool of two by two after it.
fn pooled(plain: Convolution) -> Convolution {
    Convolution { sweep: Sweep { pools: true, ..plain.sweep }, ..plain }
}

fn require_side(name: &str, least: i64, [_, height, width]: [i64; 3]) -> Result<()> {
    ensure!(
        height.min(width) >= least,
        "{name} needs images of at least {least}x{least}, and these are {width}x{height}"
    );
    Ok(())
}
