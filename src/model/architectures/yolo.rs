//! YOLOv5 as FedCV has it. Its output is `[clients, images, anchors, 5 + classes]`: the anchors of each cell, row after
//! row, for each of the [`LEVELS`]. An anchor has a box's centre and size, whether it holds an object, and its class.

use std::rc::Rc;

use anyhow::{Result, ensure};
use tch::Tensor;

use super::Network;
use super::convolutional::{Kernel, Shape};
use crate::compute::Sweep;
use crate::model::builder::Builder;
use crate::model::layers::{Activation, Convolution, MaxPool, doubled, joined};
use crate::model::origin::Origin;
use crate::model::pass::{Pass, Stage, Stages};

pub const NAME: &str = "yolov5";
const MOST_MULTIPLE: f64 = 4.0;

/// A grid of cells over the image.
pub struct Level {
    /// A cell's side, in pixels.
    pub stride: u32,
    /// Widths and heights, in pixels.
    pub anchors: [[f32; 2]; 3],
}

pub const LEVELS: [Level; 3] = [
    Level { stride: 8, anchors: [[10.0, 13.0], [16.0, 30.0], [33.0, 23.0]] },
    Level { stride: 16, anchors: [[30.0, 61.0], [62.0, 45.0], [59.0, 119.0]] },
    Level { stride: 32, anchors: [[116.0, 90.0], [156.0, 198.0], [373.0, 326.0]] },
];

/// Layers are numbered as in the original's list.
pub fn build(builder: &mut Builder, [channels, height, width]: Shape, classes: i64) -> Result<Network> {
    let [wide, deep] = [(builder.settings.width, 0.5), (builder.settings.depth, 0.33)]
        .map(|(own, usual)| own.map_or(usual, |own| own.0));
    ensure!(wide.max(deep) <= MOST_MULTIPLE, "`model.width` and `model.depth` may be {MOST_MULTIPLE} at most");
    let mut maker = Maker { builder, shape: [4 * channels, height / 2, width / 2], wide, deep };
    let body: Stages = vec![
        Box::new(Focus(maker.unit("model.0.conv", maker.kernel(64, 3, 1))?)),
        Box::new(maker.layer(1, 128, 3, 2)?),
        Box::new(maker.csp(2, 128, 3, true)?),
        Box::new(maker.layer(3, 256, 3, 2)?),
        Box::new(maker.csp(4, 256, 9, true)?),
        Box::new(maker.pyramid(classes)?),
    ];
    Ok(Network { body, head: Vec::new() })
}

struct Maker<'a, 'b> {
    builder: &'a mut Builder<'b>,
    /// Of the last layer's output.
    shape: Shape,
    wide: f64,
    deep: f64,
}

impl Maker<'_, '_> {
    /// All from the first level of the backbone on.
    fn pyramid(&mut self, classes: i64) -> Result<Pyramid> {
        let fine = self.shape;
        let to_middle: Stages = vec![Box::new(self.layer(5, 512, 3, 2)?), Box::new(self.csp(6, 512, 9, true)?)];
        let middle = self.shape;
        let to_coarse: Stages = vec![
            Box::new(self.layer(7, 1024, 3, 2)?),
            Box::new(self.spp(8)?),
            Box::new(self.csp(9, 1024, 3, false)?),
            Box::new(self.layer(10, 512, 1, 1)?),
        ];
        let coarse = self.join(middle);
        let up_to_middle: Stages = vec![Box::new(self.csp(13, 512, 3, false)?), Box::new(self.layer(14, 256, 1, 1)?)];
        let upper_middle = self.join(fine);
        let first = (self.csp(17, 256, 3, false)?, self.head(0, classes));
        let down_to_middle = self.layer(18, 256, 3, 2)?;
        self.join(upper_middle);
        let second = (self.csp(20, 512, 3, false)?, self.head(1, classes));
        let down_to_coarse = self.layer(21, 512, 3, 2)?;
        self.join(coarse);
        let third = (self.csp(23, 1024, 3, false)?, self.head(2, classes));
        Ok(Pyramid {
            backbone: [to_middle, to_coarse],
            up_to_middle,
            down: [down_to_middle, down_to_coarse],
            levels: [first, second, third],
        })
    }

    /// Adds another output's channels, at that one's size. It gives the shape before.
    fn join(&mut self, other: Shape) -> Shape {
        let joint = [self.shape[0] + other[0], other[1], other[2]];
        std::mem::replace(&mut self.shape, joint)
    }

    fn kernel(&self, channels: i64, side: i64, stride: i64) -> Kernel {
        Kernel::new((channels as f64 * self.wide / 8.0).ceil() as i64 * 8, side, stride)
    }

    fn layer(&mut self, number: usize, channels: i64, side: i64, stride: i64) -> Result<Stages> {
        self.unit(&format!("model.{number}"), self.kernel(channels, side, stride))
    }

    fn unit(&mut self, name: &str, kernel: Kernel) -> Result<Stages> {
        Ok(vec![
            Box::new(self.plain(&format!("{name}.conv"), kernel)?),
            Box::new(self.builder.image_norm(&format!("{name}.bn"), kernel.outputs)?),
            Box::new(Activation::Hardswish),
        ])
    }

    fn plain(&mut self, name: &str, kernel: Kernel) -> Result<Convolution> {
        let origin = Origin::Uniform { inputs: self.shape[0] * kernel.side * kernel.side };
        self.builder.convolution(name, &mut self.shape, kernel, origin)
    }

    fn csp(&mut self, number: usize, channels: i64, bottlenecks: usize, adds_input: bool) -> Result<Branches> {
        let (name, whole, input) =
            (|part: &str| format!("model.{number}.{part}"), self.kernel(channels, 1, 1), self.shape);
        let half = Kernel::new(whole.outputs / 2, 1, 1);
        let mut deep = self.unit(&name("cv1"), half)?;
        for bottleneck in 0..((bottlenecks as f64 * self.deep).round_ties_even() as usize).max(1) {
            let mut own = self.unit(&name(&format!("m.{bottleneck}.cv1")), half)?;
            own.extend(self.unit(&name(&format!("m.{bottleneck}.cv2")), Kernel { side: 3, ..half })?);
            deep.push(if adds_input { Box::new(AddedToInput(own)) } else { Box::new(own) });
        }
        deep.push(Box::new(self.plain(&name("cv3"), half)?));
        self.shape = input;
        let shallow = self.plain(&name("cv2"), half)?;
        self.shape[0] = whole.outputs;
        let mut exit: Stages =
            vec![Box::new(self.builder.image_norm(&name("bn"), whole.outputs)?), Box::new(Activation::LeakyRelu)];
        exit.extend(self.unit(&name("cv4"), whole)?);
        Ok(Branches { entry: Vec::new(), branches: vec![Box::new(deep), Box::new(shallow)], exit })
    }

    fn spp(&mut self, number: usize) -> Result<Branches> {
        let whole = self.shape[0];
        let entry = self.unit(&format!("model.{number}.cv1"), Kernel::new(whole / 2, 1, 1))?;
        let mut branches: Stages = vec![Box::new(Stages::new())];
        branches.extend([5, 9, 13].map(|side| Box::new(MaxPool { side, stride: 1 }) as _));
        self.shape[0] *= branches.len() as i64;
        Ok(Branches { entry, branches, exit: self.unit(&format!("model.{number}.cv2"), Kernel::new(whole, 1, 1))? })
    }

    /// It starts out expecting eight objects in an image of 640 pixels, and all classes alike (Lin et al., 2017).
    fn head(&mut self, level: usize, classes: i64) -> Convolution {
        let ([inputs, height, width], outputs) = (self.shape, 3 * (5 + classes));
        let cells = (640.0 / LEVELS[level].stride as f32).powi(2);
        let prior = |output: i64| match output % (5 + classes) {
            0..4 => 0.0,
            4 => (8.0 / cells).ln(),
            _ => -(classes as f32).ln(),
        };
        let priors = Origin::Given(Rc::new(Tensor::from_slice(&Vec::from_iter((0..outputs).map(prior)))));
        self.builder.reads(outputs * height * width);
        Convolution {
            weight: self.builder.of_head(
                format!("model.24.m.{level}.weight"),
                &[outputs, inputs, 1, 1],
                Origin::Uniform { inputs },
            ),
            bias: Some(self.builder.of_head(format!("model.24.m.{level}.bias"), &[outputs], priors)),
            sweep: Sweep { stride: 1, padding: 0, pools: false },
        }
    }
}

/// Each two by two square becomes one pixel with four times the channels.
struct Focus(Stages);

impl Stage for Focus {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let phases =
            [[0, 0], [1, 0], [0, 1], [1, 1]].map(|[down, across]| x.slice(3, down, None, 2).slice(4, across, None, 2));
        self.0.forward(&joined(&phases), pass)
    }
}

struct AddedToInput(Stages);

impl Stage for AddedToInput {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        x + self.0.forward(x, pass)
    }
}

/// Branches from one input, whose channels are joined.
struct Branches {
    entry: Stages,
    branches: Stages,
    exit: Stages,
}

impl Stage for Branches {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let x = self.entry.forward(x, pass);
        self.exit.forward(&joined(&Vec::from_iter(self.branches.iter().map(|branch| branch.forward(&x, pass)))), pass)
    }
}

/// Down the rest of the backbone, up to its finest level, and down again past the three heads.
struct Pyramid {
    backbone: [Stages; 2],
    up_to_middle: Stages,
    down: [Stages; 2],
    levels: [(Branches, Convolution); 3],
}

impl Stage for Pyramid {
    fn forward(&self, fine: &Tensor, pass: &Pass) -> Tensor {
        let middle = self.backbone[0].forward(fine, pass);
        let coarse = self.backbone[1].forward(&middle, pass);
        let middle = self.up_to_middle.forward(&joined(&[doubled(&coarse), middle]), pass);
        let (mut x, mut outputs) = (doubled(&middle), Vec::new());
        for (level, ((features, head), across)) in
            self.levels.iter().zip([fine.shallow_clone(), middle, coarse]).enumerate()
        {
            x = features.forward(&joined(&[x, across]), pass);
            outputs.push(head.forward(&x, pass).permute([0, 1, 3, 4, 2]).unflatten(4, [3, -1]).flatten(2, 4));
            x = self.down.get(level).map(|down| down.forward(&x, pass)).unwrap_or(x);
        }
        Tensor::cat(&outputs, 2)
    }
}
