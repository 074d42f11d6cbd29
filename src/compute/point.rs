//! Trainable values that move along random directions, which are made a piece at a time and never kept.
//!
//! All of this is computed in host memory, in a fixed order, so that every rank gets the same bits whatever its device.

use tch::{Device, Kind, Tensor};
use xxhash_rust::xxh3::xxh3_64;

use super::directions::Direction;
use super::host::{download, for_each_chunk, host_slice, host_values};
use super::layout::{Layout, Param, Spec};
use super::weights::{Frozen, Kept, Plain, Weight, Weights};

/// Values that stay in the first cache while every direction is added to them.
const PIECE: usize = 2048;
/// Values that one thread takes at a time.
const RUN: usize = 16 * PIECE;

/// Each tensor is a flat buffer on the CPU.
pub struct Point<'a> {
    pub layout: &'a Layout,
    pub values: Tensor,
    /// Present with momentum.
    pub velocity: Option<Tensor>,
    /// If present, directions are divided by its root.
    pub curvature: Option<Tensor>,
}

/// A step of SGD, whose gradient is the mean of the seed's directions, each times its slope.
pub struct Stride<'a> {
    pub seed: u64,
    pub slopes: &'a [f32],
    pub rate: f32,
    /// How far the curvature moves towards the gradient's square.
    pub renewal: f32,
}

#[derive(Clone, Copy)]
pub struct Inertia {
    pub momentum: f32,
    pub weight_decay: f32,
    /// Added to the square that the curvature moves towards.
    pub epsilon: f32,
}

/// A direction, and how far to go along it.
pub type Shift = (Direction, f32);

impl Point<'_> {
    /// It shares the curvature, and so must take no stride that renews it.
    pub fn copy(&self) -> Self {
        let (velocity, curvature) =
            (self.velocity.as_ref().map(Tensor::copy), self.curvature.as_ref().map(Tensor::shallow_clone));
        Self { layout: self.layout, values: self.values.copy(), velocity, curvature }
    }

    /// Moves in place. All the strides see the curvature as it was before the first.
    pub fn take(&mut self, strides: &[Stride], inertia: Inertia) {
        let mut rests =
            [Some(&mut self.values), self.velocity.as_mut(), self.curvature.as_mut()].map(|flat| flat.map(host_values));
        let mut runs = Vec::new();
        for (_, spec) in self.layout.iter().filter(|(_, spec)| spec.trainable) {
            for start in (0..spec.values() as usize).step_by(RUN) {
                let length = RUN.min(spec.values() as usize - start);
                runs.push((
                    number_of(spec),
                    start,
                    rests.each_mut().map(|rest| rest.as_mut()?.split_off_mut(..length)),
                ));
            }
        }
        for_each_chunk(&mut runs, 1, |_, run| {
            let (parameter, start, [values, velocity, curvature]) = &mut run[0];
            let (mut velocity, mut curvature) = (
                velocity.iter_mut().flat_map(|run| run.chunks_mut(PIECE)),
                curvature.iter_mut().flat_map(|run| run.chunks_mut(PIECE)),
            );
            for (values, start) in
                values.iter_mut().flat_map(|run| run.chunks_mut(PIECE)).zip((*start..).step_by(PIECE))
            {
                take_piece((*parameter, start), values, velocity.next(), curvature.next(), strides, inertia);
            }
        });
    }

    /// One copy of the model for each shift. The values themselves never change.
    pub fn shifted<'s>(&'s self, frozen: &Frozen, shifts: &'s [Shift]) -> Shifted<'s> {
        let curvature = self.curvature.as_ref().map(|flat| self.layout.views(&flat.unsqueeze(0), None));
        Shifted { layout: self.layout, plain: Plain::new(self.layout, frozen, &self.values), curvature, shifts }
    }
}

fn take_piece(
    (parameter, start): (u32, usize),
    values: &mut [f32],
    mut velocity: Option<&mut [f32]>,
    mut curvature: Option<&mut [f32]>,
    strides: &[Stride],
    Inertia { momentum, weight_decay, epsilon }: Inertia,
) {
    let roots = curvature.as_ref().map(|curvature| Vec::from_iter(curvature.iter().map(|own| own.sqrt())));
    for &Stride { seed, slopes, rate, renewal } in strides {
        let gradient = &mut [0.0; PIECE][..values.len()];
        for (slope, number) in slopes.iter().zip(0..) {
            Direction { seed, number }.add_to(gradient, parameter, start, slope / slopes.len() as f32);
        }
        if let Some((roots, curvature)) = roots.as_ref().zip(curvature.as_mut()) {
            gradient.iter_mut().zip(roots).for_each(|(own, root)| *own /= root);
            for (curvature, own) in curvature.iter_mut().zip(&*gradient).filter(|_| renewal > 0.0) {
                *curvature += renewal * (own * own + epsilon - *curvature);
            }
        }
        gradient.iter_mut().zip(&*values).for_each(|(own, value)| *own += weight_decay * value);
        if let Some(velocity) = &mut velocity {
            for (own, velocity) in gradient.iter_mut().zip(velocity.iter_mut()) {
                *velocity = momentum * *velocity + *own;
                *own = *velocity;
            }
        }
        values.iter_mut().zip(&*gradient).for_each(|(value, own)| *value -= rate * own);
    }
}

/// From its name, so that the order of parameters may change between releases.
fn number_of(spec: &Spec) -> u32 {
    xxh3_64(spec.name.as_bytes()) as u32
}

/// Weights that are shifted as a layer asks for them.
pub struct Shifted<'a> {
    layout: &'a Layout,
    plain: Plain,
    curvature: Option<Vec<Option<Tensor>>>,
    shifts: &'a [Shift],
}

impl Shifted<'_> {
    /// For each shift, `count` runs of `length` values, each of which starts at the parameter's value that `start` gives.
    fn runs(
        &self,
        param: Param,
        base: &Tensor,
        [count, length]: [usize; 2],
        start: impl Fn(usize) -> usize + Sync,
    ) -> Tensor {
        let curvature = self.curvature.as_ref().and_then(|views| views[param.0].as_ref()).map(host_slice);
        let (base, shifts, parameter) = (host_slice(base), self.shifts, number_of(self.layout.spec(param)));
        let mut shifted = Tensor::empty([(shifts.len() * count * length) as i64], (Kind::Float, Device::Cpu));
        for_each_chunk(host_values(&mut shifted), RUN, |mut at, mut rest| {
            while !rest.is_empty() {
                let piece = rest
                    .split_off_mut(..PIECE.min(length - at % length).min(rest.len()))
                    .expect("it is no longer than the rest");
                let ((direction, distance), first) = (shifts[at / length / count], start(at / length) + at % length);
                piece.fill(0.0);
                direction.add_to(piece, parameter, first, distance);
                if let Some(curvature) = curvature {
                    piece.iter_mut().zip(&curvature[first..]).for_each(|(own, curvature)| *own /= curvature.sqrt());
                }
                piece.iter_mut().zip(&base[first..]).for_each(|(own, value)| *own += value);
                at += piece.len();
            }
        });
        shifted
    }

    /// `None` for a parameter that stays as it is.
    fn moving<'w>(&self, param: Param, weight: &'w Weight) -> Option<&'w Tensor> {
        let moves = self.layout.spec(param).trainable && self.shifts.iter().any(|(_, distance)| *distance != 0.0);
        if let (Kept::Plain(base), true) = (&weight.kept, moves) { Some(base) } else { None }
    }
}

impl Weights for Shifted<'_> {
    fn weight(&self, param: Param) -> Weight {
        let weight = self.plain.weight(param);
        let Some(base) = self.moving(param, &weight) else { return weight };
        let shape = [&[self.shifts.len() as i64], &base.size()[1..]].concat();
        Weight {
            kept: Kept::Plain(self.runs(param, base, [1, base.numel()], |_| 0).view(&shape[..])),
            usage: weight.usage,
        }
    }

    /// Only the rows that are read are shifted.
    fn look_up(&self, param: Param, places: &Tensor) -> Tensor {
        let weight = self.plain.weight(param);
        let Some(table) = self.moving(param, &weight) else { return self.plain.look_up(param, places) };
        let (rows, width) = (download::<i64>(places), table.size()[2] as usize);
        let found = self.runs(param, table, [rows.len() / self.shifts.len(), width], |run| rows[run] as usize * width);
        weight.usage.cast(&found.view([places.size()[0], -1, width as i64]))
    }
}
