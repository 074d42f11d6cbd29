//! The unit that ResNets and detectors are made of: a convolution with no bias, and a norm.

use anyhow::{Result, ensure};

use crate::compute::Sweep;
use crate::model::builder::Builder;
use crate::model::layers::{Convolution, ImageNorm, Over};
use crate::model::origin::Origin;
use crate::model::settings::Normalisation;

/// Channels, height and width.
pub type Shape = [i64; 3];

/// A square kernel, padded so that a stride of one keeps the size.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub outputs: i64,
    pub side: i64,
    pub stride: i64,
}

impl Kernel {
    pub fn new(outputs: i64, side: i64, stride: i64) -> Self {
        Self { outputs, side, stride }
    }

    pub fn output(self, [_, height, width]: Shape) -> Shape {
        [self.outputs, (height - 1) / self.stride + 1, (width - 1) / self.stride + 1]
    }
}

impl Builder<'_> {
    /// `shape` goes from the input's to the output's.
    pub(super) fn convolution(
        &mut self,
        name: &str,
        shape: &mut Shape,
        kernel: Kernel,
        origin: Origin,
    ) -> Result<Convolution> {
        let Kernel { outputs, side, stride } = kernel;
        let weight = self.pretrained_or(format!("{name}.weight"), &[outputs, shape[0], side, side], origin)?;
        *shape = kernel.output(*shape);
        self.reads(shape.iter().product());
        Ok(Convolution { weight, bias: None, sweep: Sweep { stride, padding: side / 2, pools: false } })
    }

    /// The one that `model.norm` asks for.
    pub(super) fn image_norm(&mut self, name: &str, channels: i64) -> Result<ImageNorm> {
        let weight = self.pretrained_or(format!("{name}.weight"), &[channels], Origin::Constant(1.0))?;
        let bias = self.pretrained_or(format!("{name}.bias"), &[channels], Origin::Constant(0.0))?;
        let over = match self.settings.norm {
            Some(Normalisation::Group { groups }) => {
                let groups = i64::from(groups.get());
                ensure!(
                    channels % groups == 0,
                    "`model.norm.groups` is {groups}, which does not divide a layer's {channels} channels"
                );
                Over::Groups(groups)
            }
            Some(Normalisation::Batch {}) | None => {
                let running = [("running_mean", 0.0), ("running_var", 1.0)]
                    .map(|(part, first)| self.running(format!("{name}.{part}"), &[channels], Origin::Constant(first)));
                Over::Batch { running, is_frozen: !running.iter().all(|&param| self.built.layout.is_statistic(param)) }
            }
        };
        Ok(ImageNorm { weight, bias, over })
    }
}
