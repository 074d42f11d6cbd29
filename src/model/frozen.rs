//! Loading the weights that do not train.
//!
//! On a CPU they are mapped from the model's own files or, where they must be converted, from one file in memory, so
//! that a host has them once however many ranks it has.

use std::fs::File;

use anyhow::{Context, Result};
use tch::{Device, Kind, Tensor};

use super::builder::Role;
use super::origin::Origin;
use super::stored::RUN;
use super::{Model, Spread};
use crate::compute::{
    BLOCK, Frozen, Kept, Param, Quantisation, Quantised, Usage, host_bytes, host_bytes_mut, host_slice, map_tensor,
    memory_file,
};

const ALIGNMENT: usize = 64;

/// How a frozen parameter is kept.
#[derive(Clone, Copy)]
enum Form {
    Plain(Kind),
    /// All the scales, and then all the codes.
    Quantised(Quantisation),
}

impl Model {
    /// The file that [`Self::frozen_weights`] needs on a CPU, or `None` if the model's own will do.
    pub fn converted_weights(&self) -> Result<Option<File>> {
        let length: usize = self.to_convert().map(|(param, _)| self.frozen_bytes_of(param)).sum();
        if length == 0 {
            return Ok(None);
        }
        let (file, mut map) = memory_file(length).context("cannot make room for the model's weights")?;
        let mut rest = &mut map[..];
        for (param, name) in self.to_convert() {
            self.convert(param, name, rest.split_off_mut(..self.frozen_bytes_of(param)).expect("the file has room"))?;
        }
        Ok(Some(file))
    }

    /// `converted` is what [`Self::converted_weights`] gave in another process, if that is at hand.
    pub fn frozen_weights(&self, spread: &Spread, converted: Option<File>) -> Result<Frozen> {
        let converted = match converted {
            None if spread.devices[0] == Device::Cpu => self.converted_weights()?,
            given => given,
        };
        let mut rest = converted.map(|file| map_tensor(&file)).transpose().context("cannot map the model's weights")?;
        let mut load = |param: Param, device: Device| {
            let (form, length, shape) =
                (self.form(param), self.frozen_bytes_of(param) as i64, &self.layout.spec(param).shape);
            let bytes = match (&self.built.origins[param.index()], &mut rest) {
                _ if self.is_foreign[param.index()] => return Ok(Kept::Plain(Tensor::new())),
                (Origin::Stored(name), _) if device == Device::Cpu && self.is_ready(param, name) => {
                    self.stored.mapped(name)?
                }
                (Origin::Stored(_), Some(rest)) => std::mem::replace(rest, rest.slice(0, length, None, 1)),
                (Origin::Stored(name), None) => {
                    let mut bytes = Tensor::empty([length], (Kind::Uint8, Device::Cpu));
                    self.convert(param, name, host_bytes_mut(&mut bytes))?;
                    bytes.to(device)
                }
                _ => return Ok(Kept::Plain(self.first_value(param)?.to(device).unsqueeze(0))),
            };
            anyhow::Ok(form.within(&bytes, shape))
        };
        let statistics = self.starting_statistics()?.to(spread.devices[0]);
        let views = self.layout.statistics().views(&statistics.unsqueeze(0), None);
        let weights = self.layout.iter().zip(views).map(|((param, spec), statistic)| {
            let device = spread.device_of(self.block_of(param));
            Ok(match statistic {
                Some(view) => (Usage { kind: Kind::Float, device }, Some(Kept::Plain(view))),
                None => (
                    Usage { kind: self.precision.kind(), device },
                    (!spec.trainable).then(|| load(param, device)).transpose()?,
                ),
            })
        });
        Ok(Frozen { weights: weights.collect::<Result<_>>()?, statistics })
    }

    pub fn frozen_bytes(&self) -> usize {
        self.layout.iter().filter(|(_, spec)| !spec.trainable).map(|(param, _)| self.frozen_bytes_of(param)).sum()
    }

    pub(super) fn frozen_bytes_of(&self, param: Param) -> usize {
        let values = self.layout.spec(param).values() as usize;
        let bytes = match self.form(param) {
            Form::Plain(kind) => values * kind.elt_size_in_bytes(),
            Form::Quantised(quantisation) => values.div_ceil(BLOCK) * (size_of::<f32>() + quantisation.code_bytes()),
        };
        bytes.next_multiple_of(ALIGNMENT)
    }

    fn form(&self, param: Param) -> Form {
        let kind = self.precision.kind();
        let stored = self.built.origins[param.index()].stored_name().and_then(|name| self.stored.kind(name).ok());
        match (self.built.roles[param.index()], self.settings.quantisation, stored) {
            (Role::Matrix, Some(quantisation), _) if self.block_of(param).is_some() => Form::Quantised(quantisation),
            // Its rows are widened as they are read.
            (Role::Table, _, Some(stored)) if stored.elt_size_in_bytes() <= kind.elt_size_in_bytes() => {
                Form::Plain(stored)
            }
            _ => Form::Plain(kind),
        }
    }

    fn is_ready(&self, param: Param, name: &str) -> bool {
        matches!(self.form(param), Form::Plain(kind) if self.stored.is_ready_as(name, kind))
    }

    fn to_convert(&self) -> impl Iterator<Item = (Param, &str)> {
        let frozen = self.layout.iter().filter(|(param, spec)| {
            !spec.trainable && !self.is_foreign[param.index()] && !self.layout.is_statistic(*param)
        });
        frozen.filter_map(|(param, _)| match &self.built.origins[param.index()] {
            Origin::Stored(name) if !self.is_ready(param, name) => Some((param, &**name)),
            _ => None,
        })
    }

    fn convert(&self, param: Param, name: &str, bytes: &mut [u8]) -> Result<()> {
        let values = self.layout.spec(param).values() as usize;
        for start in (0..values).step_by(RUN) {
            let run = self.stored.read(name, start..values.min(start + RUN))?;
            match self.form(param) {
                Form::Plain(kind) => {
                    let run = run.to_kind(kind);
                    bytes[start * kind.elt_size_in_bytes()..][..host_bytes(&run).len()]
                        .copy_from_slice(host_bytes(&run));
                }
                Form::Quantised(quantisation) => {
                    let (scales, codes) = bytes.split_at_mut(values.div_ceil(BLOCK) * size_of::<f32>());
                    let (scales, codes) = (
                        &mut bytemuck::cast_slice_mut(scales)[start / BLOCK..],
                        &mut codes[start / BLOCK * quantisation.code_bytes()..],
                    );
                    quantisation.encode(host_slice(&run.to_kind(Kind::Float)), scales, codes);
                }
            }
        }
        Ok(())
    }
}

impl Form {
    /// The parameter that `bytes` start with.
    fn within(self, bytes: &Tensor, shape: &[i64]) -> Kept {
        let values = shape.iter().product::<i64>() as usize;
        let part = |start: usize, length: usize| bytes.narrow(0, start as i64, length as i64);
        match self {
            Self::Plain(kind) => {
                Kept::Plain(part(0, values * kind.elt_size_in_bytes()).view_dtype(kind).view(shape).unsqueeze(0))
            }
            Self::Quantised(quantisation) => {
                let (blocks, shape) = (values.div_ceil(BLOCK), shape.to_vec());
                let scales = part(0, blocks * size_of::<f32>()).view_dtype(Kind::Float);
                Kept::Quantised(Quantised {
                    quantisation,
                    shape,
                    scales,
                    codes: part(blocks * size_of::<f32>(), blocks * quantisation.code_bytes()),
                })
            }
        }
    }
}
