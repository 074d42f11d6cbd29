//! Where a parameter's first value comes from.

use std::rc::Rc;

use anyhow::{Context, Result};
use rand::RngExt;
use rand_distr::StandardNormal;
use tch::Tensor;

use super::stored::Stored;
use crate::compute::{Param, Purpose, Seed, Spec};

#[derive(Clone)]
pub enum Origin {
    Stored(String),
    /// Those of a stored matrix from this one on.
    Columns(String, i64),
    /// Random rows of a stored table.
    RowsOf(String),
    Normal {
        deviation: f64,
    },
    /// PyTorch's default for a layer: uniform within one over the root of its inputs.
    Uniform {
        inputs: i64,
    },
    Constant(f64),
    Given(Rc<Tensor>),
}

impl Origin {
    /// In the precision that it is stored in.
    pub fn value(&self, param: Param, spec: &Spec, stored: &Stored, seed: Seed) -> Result<Tensor> {
        let mut random = seed.stream(Purpose::Initialisation, [param.index(), 0]);
        let mut draw: Box<dyn FnMut() -> f64> = match *self {
            Self::Stored(ref name) => return Ok(stored.read(name, 0..spec.values() as usize)?.view(&spec.shape[..])),
            Self::Columns(ref name, first) => {
                return Ok(stored.whole(name)?.narrow(1, first, spec.shape[1]).contiguous());
            }
            Self::RowsOf(ref name) => {
                let (name, shape) = stored.find(name).context("the table is stored")?;
                let rows = (0..spec.shape[0]).map(|_| random.random_range(0..shape[0] as usize) * shape[1] as usize);
                let rows = rows.map(|start| stored.read(name, start..start + shape[1] as usize));
                return Ok(Tensor::stack(&rows.collect::<Result<Vec<_>>>()?, 0));
            }
            Self::Given(ref value) => return Ok(value.shallow_clone()),
            Self::Normal { deviation } => Box::new(move || deviation * random.sample::<f64, _>(StandardNormal)),
            Self::Uniform { inputs } => Box::new(move || random.random_range(-1.0..1.0) / (inputs as f64).sqrt()),
            Self::Constant(value) => Box::new(move || value),
        };
        let values: Vec<f32> = (0..spec.values()).map(|_| draw() as f32).collect();
        Ok(Tensor::from_slice(&values).view(&spec.shape[..]))
    }

    /// The stored tensor that it takes.
    pub fn stored_name(&self) -> Option<&str> {
        if let Self::Stored(name) | Self::Columns(name, _) = self { Some(name) } else { None }
    }
}
