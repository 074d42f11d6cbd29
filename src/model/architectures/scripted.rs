//! A user's own TorchScript module as one stage.
//!
//! The module's tensors are pointed at ours before each call, and not replaced, since an LSTM also holds its own in a list.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tch::{Device, Kind, Tensor};

use super::{Architecture, Blueprint, Count, Network, with_defaults};
use crate::compute::{InputFault, Param, Script, backward, differentiable, upload, write_tensors};
use crate::model::builder::Builder;
use crate::model::origin::Origin;
use crate::model::{Geometry, Head, ImageFormat, Packing, Pass, Stage, stored};

/// In a trained model's folder.
pub const FILE: &str = "model.pt";
/// A guess at the values that a pass keeps for each one of an image, and for each token.
const KEPT_PER_VALUE: i64 = 32;
const KEPT_PER_TOKEN: i64 = 2048;

/// What a module of text needs of an architecture is only its vocabulary.
pub const TORCHSCRIPT: Architecture = Architecture {
    model_type: "torchscript",
    class: "TorchScript",
    usual_lora_targets: &[],
    usual_ia3_targets: &[],
    takes_prefix: false,
    inert_keys: "",
    fixed_keys: "{}",
    read: |config| Ok(Box::new(with_defaults::<OfText>(config, "{}")?)),
};

#[derive(Deserialize)]
struct OfText {
    vocab_size: Count,
}

impl Blueprint for OfText {
    fn geometry(&self) -> Geometry {
        Geometry { vocabulary: self.vocab_size.0 as usize, positions: 1 << 16, causal: true, ..Geometry::default() }
    }

    fn build(&self, _: &mut Builder, _: &Head) -> Result<Network> {
        bail!("the model's folder has no {FILE}")
    }
}

pub struct Scripted {
    script: Script,
    /// Each with the module's own tensor.
    parameters: Vec<(Param, Tensor)>,
    /// By name. A module may put another tensor in a buffer's place.
    statistics: HashMap<String, Param>,
    scores_tokens: bool,
    outputs: i64,
}

impl Scripted {
    pub fn open(
        path: &Path,
        builder: &mut Builder,
        images: Option<&ImageFormat>,
        head: &Head,
        outputs: usize,
    ) -> Result<Rc<Self>> {
        let remedy = "make it with `torch.jit.script(model).save(FILE)`, and not with `torch.save`";
        let script = Script::load(path)
            .with_context(|| format!("`model.name`: {} is no TorchScript module; {remedy}", path.display()))?;
        let (mut parameters, mut statistics) = (Vec::<(Param, Tensor)>::new(), HashMap::new());
        for (name, own) in script.parameters().into_iter().filter(|(_, own)| own.requires_grad() && own.numel() > 0) {
            ensure!(
                own.kind() == Kind::Float,
                "`model.name`: its `{name}` is not in fp32; call `model.float()` before saving it"
            );
            if !parameters.iter().any(|(_, tied)| tied.is_set_to(&own)) {
                parameters.push((builder.drawn(name, &own.size(), Origin::Given(own.detach().copy().into())), own));
            }
        }
        // What fp32 cannot hold, such as a mask with infinities, is no running statistic.
        let fits = |own: &Tensor| {
            own.numel() > 0 && own.to_kind(Kind::Float).nan_to_num(0.0, 0.0, 0.0).to_kind(own.kind()).equal(own)
        };
        for (name, own) in script.buffers().into_iter().filter(|(_, own)| own.kind() != Kind::Bool && fits(own)) {
            statistics.insert(
                name.clone(),
                builder.statistic(name, &own.size(), Origin::Given(own.to_kind(Kind::Float).copy().into())),
            );
        }
        builder.built.has_dropout = true;
        builder.reads(images.map_or(KEPT_PER_TOKEN + outputs as i64, |images| {
            KEPT_PER_VALUE * images.shape.iter().product::<usize>() as i64
        }));
        let scripted = Self {
            script,
            parameters,
            statistics,
            scores_tokens: !matches!(head, Head::Example(_)),
            outputs: outputs as i64,
        };
        if let Some(ImageFormat { shape: [channels, height, width], .. }) = images {
            let batch = Tensor::zeros([2, *channels as i64, *height as i64, *width as i64], (Kind::Float, Device::Cpu));
            drop(tch::no_grad(|| scripted.call(&[as_given(&batch)], false))?);
        }
        Ok(Rc::new(scripted))
    }

    /// Writes the module with these values, and the same as a `state_dict` in safetensors.
    pub fn export(&self, value: impl Fn(Param) -> Tensor, folder: &Path) -> Result<()> {
        // A view would be saved with all that it is a view of.
        self.point_at(|param| value(param).to(Device::Cpu).copy(), Device::Cpu, |_| true);
        self.script.save(&folder.join(FILE))?;
        let all = self.script.parameters().into_iter().chain(self.script.buffers());
        let as_float =
            |own: Tensor| own.detach().to_kind(if own.kind() == Kind::Float { Kind::Float } else { Kind::Double });
        write_tensors(all.map(|(name, own)| (name, as_float(own))).collect(), &folder.join(stored::SINGLE))
    }

    fn point_at(&self, value: impl Fn(Param) -> Tensor, device: Device, trains: impl Fn(Param) -> bool) {
        for (_, mut own) in self.script.parameters().into_iter().filter(|(_, own)| own.device() != device) {
            own.set_data(&own.detach().to(device));
        }
        for (param, own) in &self.parameters {
            own.set_requires_grad(trains(*param)).set_data(&value(*param));
        }
        for (name, mut own) in self.script.buffers() {
            let ours = self
                .statistics
                .get(&name)
                .map(|&param| if own.is_floating_point() { value(param).copy() } else { value(param).round() });
            own.set_data(&ours.unwrap_or_else(|| own.detach()).to_device_(device, own.kind(), false, false));
        }
    }

    fn call(&self, inputs: &[Tensor], training: bool) -> Result<Tensor> {
        let (inputs, size) = (&inputs[..self.script.inputs.min(inputs.len())], inputs[0].size());
        let scores = self
            .script
            .run(inputs, training)
            .with_context(|| format!("the TorchScript module fails on an input of {size:?}"))?;
        let expected = [&size[..1 + usize::from(self.scores_tokens)], &[self.outputs]].concat();
        ensure!(
            scores.size() == expected,
            "the TorchScript module gives {:?} for an input of {size:?}, and the task needs {expected:?}",
            scores.size()
        );
        Ok(scores)
    }

    /// One client's scores of the rows that are read.
    fn score(&self, x: &Tensor, pass: &Pass, client: i64) -> Result<Tensor> {
        let (inputs, places) = match pass.packing {
            Some(packing) => side_by_side(x, packing, client),
            None => (vec![as_given(&x.get(client))], Vec::new()),
        };
        // Batch norm has no statistics of a single row, so that is scored by the running ones.
        let training = pass.keys.is_some() && (inputs[0].size()[0] > 1 || self.statistics.is_empty());
        pass.keys.as_ref().inspect(|keys| tch::manual_seed(keys.int64_value(&[client, 0, 0])));
        let scores = self.call(&inputs, training)?;
        for (name, own) in self.script.buffers().into_iter().filter(|_| training) {
            self.statistics.get(&name).inspect(|&&param| pass.weights.value(param).get(client).copy_(&own.detach()));
        }
        Ok(if self.scores_tokens {
            scores.flatten(0, 1).index_select(0, &upload(&places, &[-1], x.device()))
        } else {
            scores
        })
    }
}

impl Stage for Rc<Scripted> {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let trained = Vec::from_iter(
            self.parameters
                .iter()
                .filter_map(|(param, own)| Some((pass.weights.gradient(*param)?, own.shallow_clone()))),
        );
        // A group that trains has one client. Several come only as perturbed copies, which all have the same examples.
        let of_client = |client: i64| {
            let value = |param| {
                let copies = pass.weights.value(param);
                copies.get(client % copies.size()[0])
            };
            self.point_at(value, x.device(), |param| pass.weights.gradient(param).is_some());
            self.score(x, pass, client).unwrap_or_else(|error| std::panic::panic_any(InputFault(format!("{error:#}"))))
        };
        let scores = Tensor::stack(&Vec::from_iter((0..x.size()[0]).map(of_client)), 0);
        let scores =
            pass.packing.filter(|_| self.scores_tokens).map(|packing| packing.read_rows(&scores)).unwrap_or(scores);
        differentiable(&x.detach(), scores.requires_grad(), |_| {
            (scores.detach(), move |gradient: &Tensor| {
                backward(&scores, gradient);
                for (target, mut own) in trained.into_iter().filter(|(_, own)| own.grad().defined()) {
                    target.add(&own.grad().unsqueeze(0));
                    own.zero_grad();
                }
                None
            })
        })
    }
}

/// `[rows, features]` for a numeric table, and else `[rows, channels, height, width]`.
fn as_given(images: &Tensor) -> Tensor {
    if images.size()[2..] == [1, 1] { images.flatten(1, 3) } else { images.shallow_clone() }
}

/// A client's token ids with zeros after each sequence, and a mask of the real ones. It also gives each packed row's place.
fn side_by_side(ids: &Tensor, packing: &Packing, client: i64) -> (Vec<Tensor>, Vec<i64>) {
    let width = ids.size()[1];
    let sequences = Vec::from_iter(packing.keys.iter().filter(|rows| i64::from(rows[0]) / width == client));
    let longest = sequences.iter().map(|rows| rows.len()).max().unwrap_or(0);
    let rows = Vec::from_iter(
        sequences.iter().flat_map(|rows| (0..longest).map(|at| rows.get(at).map_or(-1, |&row| i64::from(row) % width))),
    );
    let mut places = vec![0; width as usize];
    rows.iter().zip(0..).filter(|(row, _)| **row >= 0).for_each(|(&row, place)| places[row as usize] = place);
    let rows = upload(&rows, &[-1, longest as i64], ids.device());
    let mask = rows.ge(0);
    (vec![ids.get(client).take(&rows) * &mask, mask], places)
}
