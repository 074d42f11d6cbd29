//! ResNet (He et al., 2016), with torchvision's first values. Where a shortcut changes the shape, it is a projection.

mod published;

use anyhow::Result;
use tch::Tensor;

pub use self::published::{PREPROCESSOR, Published};
use super::Network;
use super::convolutional::{Kernel, Shape};
use crate::model::builder::{Builder, Size};
use crate::model::layers::{Activation, MaxPool, MeanPool};
use crate::model::origin::Origin;
use crate::model::pass::{Pass, Stage, Stages};

#[derive(Clone)]
pub struct ResNet {
    stem: Kernel,
    /// Each stage's output channels, and its blocks.
    stages: Vec<(i64, usize)>,
    block: Block,
    strides_first_stage: bool,
    names: Names,
}

#[derive(Clone, Copy)]
enum Block {
    Basic,
    /// With the one of its three convolutions that has the stride.
    Bottleneck(usize),
}

/// Whose names the parameters have. timm's are torchvision's.
#[derive(Clone, Copy, PartialEq)]
enum Names {
    Torchvision,
    Transformers,
}

impl ResNet {
    /// The form for ImageNet, or for CIFAR, that has this many layers.
    pub fn of_depth(layers: usize) -> Option<Self> {
        let (block, depths) = match layers {
            18 => (Block::Basic, vec![2; 4]),
            34 => (Block::Basic, vec![3, 4, 6, 3]),
            50 => (Block::Bottleneck(1), vec![3, 4, 6, 3]),
            101 => (Block::Bottleneck(1), vec![3, 4, 23, 3]),
            152 => (Block::Bottleneck(1), vec![3, 8, 36, 3]),
            20 | 56 => (Block::Basic, vec![(layers - 2) / 6; 3]),
            _ => return None,
        };
        let stem = if depths.len() == 3 { Kernel::new(16, 3, 1) } else { Kernel::new(64, 7, 2) };
        let first = stem.outputs * if matches!(block, Block::Basic) { 1 } else { 4 };
        let stages = (0..).map(|stage| first << stage).zip(depths).collect();
        Some(Self { stem, stages, block, strides_first_stage: false, names: Names::Torchvision })
    }

    pub fn build(&self, builder: &mut Builder, mut shape: Shape, classes: i64) -> Result<Network> {
        let is_torchvision = self.names == Names::Torchvision;
        let names = if is_torchvision { ["conv1", "bn1"].map(String::from) } else { under("resnet.embedder.embedder") };
        let mut stem = unit(builder, names, &mut shape, self.stem)?;
        if self.stem.stride > 1 {
            stem.push(Box::new(MaxPool { side: 3, stride: 2 }));
            shape = Kernel::new(shape[0], 3, 2).output(shape);
        }
        // ReLU commutes with the pool, and has a quarter of the values after it.
        stem.push(Box::new(Activation::Relu));
        let mut body: Stages = vec![Box::new(stem)];
        for (stage, &(outputs, blocks)) in self.stages.iter().enumerate() {
            for block in 0..blocks {
                let stride = if block == 0 && (stage > 0 || self.strides_first_stage) { 2 } else { 1 };
                body.push(Box::new(self.residual(builder, [stage, block], &mut shape, outputs, stride)?));
            }
        }
        body.push(Box::new(MeanPool));
        let head = builder.plain_linear(
            if is_torchvision { "fc" } else { "classifier.1" },
            Size::new(shape[0], classes),
            true,
        );
        Ok(Network { body, head: vec![Box::new(head)] })
    }

    fn residual(
        &self,
        builder: &mut Builder,
        place: [usize; 2],
        shape: &mut Shape,
        outputs: i64,
        stride: i64,
    ) -> Result<Residual> {
        let (mut kernels, strided) = match self.block {
            Block::Basic => (vec![Kernel::new(outputs, 3, 1); 2], 0),
            Block::Bottleneck(strided) => (
                [(outputs / 4, 1), (outputs / 4, 3), (outputs, 1)]
                    .map(|(outputs, side)| Kernel::new(outputs, side, 1))
                    .into(),
                strided,
            ),
        };
        kernels[strided].stride = stride;
        let (mut input, mut branch) = (*shape, Stages::new());
        for (number, kernel) in kernels.into_iter().enumerate() {
            branch.extend((number > 0).then(|| Box::new(Activation::Relu) as _));
            branch.extend(unit(builder, self.names_of(place, Some(number)), shape, kernel)?);
        }
        let shortcut = match stride > 1 || input[0] != outputs {
            true => unit(builder, self.names_of(place, None), &mut input, Kernel::new(outputs, 1, stride))?,
            false => Stages::new(),
        };
        Ok(Residual { branch, shortcut })
    }

    /// Of a convolution and its norm: one of a block's branch, or else its shortcut.
    fn names_of(&self, [stage, block]: [usize; 2], number: Option<usize>) -> [String; 2] {
        let (torchvision, transformers) =
            (format!("layer{}.{block}", stage + 1), format!("resnet.encoder.stages.{stage}.layers.{block}"));
        match (self.names, number) {
            (Names::Torchvision, Some(number)) => {
                ["conv", "bn"].map(|part| format!("{torchvision}.{part}{}", number + 1))
            }
            (Names::Torchvision, None) => [0, 1].map(|part| format!("{torchvision}.downsample.{part}")),
            (Names::Transformers, Some(number)) => under(&format!("{transformers}.layer.{number}")),
            (Names::Transformers, None) => under(&format!("{transformers}.shortcut")),
        }
    }
}

pub fn built_in<const LAYERS: usize>(builder: &mut Builder, shape: Shape, classes: i64) -> Result<Network> {
    ResNet::of_depth(LAYERS).expect("there is such a form").build(builder, shape, classes)
}

fn under(module: &str) -> [String; 2] {
    ["convolution", "normalization"].map(|part| format!("{module}.{part}"))
}

fn unit(builder: &mut Builder, [convolution, norm]: [String; 2], shape: &mut Shape, kernel: Kernel) -> Result<Stages> {
    let origin = Origin::Normal { deviation: (2.0 / (kernel.outputs * kernel.side * kernel.side) as f64).sqrt() };
    Ok(vec![
        Box::new(builder.convolution(&convolution, shape, kernel, origin)?),
        Box::new(builder.image_norm(&norm, kernel.outputs)?),
    ])
}

struct Residual {
    branch: Stages,
    shortcut: Stages,
}

impl Stage for Residual {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        (self.branch.forward(x, pass) + self.shortcut.forward(x, pass)).relu_()
    }
}
