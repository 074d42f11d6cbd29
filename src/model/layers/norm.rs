use tch::Tensor;

use crate::compute::{Param, rms_norm, tracked};
use crate::model::{Pass, Stage};

/// Layer norm, or RMS norm if there is no bias.
pub struct Norm {
    pub weight: Param,
    pub bias: Option<Param>,
    pub epsilon: f64,
}

impl Stage for Norm {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let (weight, bias) = (tracked(pass.weights, self.weight), self.bias.map(|bias| tracked(pass.weights, bias)));
        let (copies, width) = weight.size2().expect("a norm's weight is [copies, width]");
        let copies = bias.iter().map(|bias| bias.size()[0]).fold(copies, i64::max);
        // libtorch's fused kernels take one weight for all rows.
        let fused = |parameter: &Tensor| (copies == 1).then(|| parameter.view([width]));
        let y = match &bias {
            Some(bias) => x.layer_norm([width], fused(&weight), fused(bias), self.epsilon, false),
            None => rms_norm(x, fused(&weight), self.epsilon),
        };
        match bias {
            _ if copies == 1 => y,
            Some(bias) => bias.unsqueeze(1).addcmul(&y, &weight.unsqueeze(1)),
            None => y * weight.unsqueeze(1),
        }
    }
}
