//! Wiring up the parties of a split model.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use tch::Device;

use super::plan::{Parts, Plan};
use crate::cluster::{Seat, World};
use crate::federation::split::{Brief, Follower, Leader, Wire};
use crate::federation::{Index, State, Store};
use crate::model::Model;
use crate::task::Learner;

/// `None` unless the model is to be split. `ranks` may be unknown.
pub fn brief(
    plan: &Plan,
    Parts { trainer, method, model }: &Parts,
    store: &Store,
    ranks: Option<usize>,
) -> Result<Option<Brief>> {
    let (Some(split), experiment) = (method.algorithm.split(), &plan.experiment) else { return Ok(None) };
    Ok(Some(Brief {
        cuts: split.cuts(&**trainer, &plan.dataset, model, ranks).context("`algorithm`")?,
        settings: experiment.model.clone(),
        source: plan.source.clone(),
        head: trainer.head(&plan.dataset).blank(),
        descent: experiment.client.descent(),
        seed: experiment.seed,
        bits: split.bits,
        store: store.clone(),
    }))
}

pub fn follow(brief: &Brief, world: &World, seat: &Seat) -> Result<()> {
    let model = brief.model(world.rank(), brief.head.clone())?;
    Follower::new(world.rank(), brief, &model, device_of(seat)?)?.serve(world.post().expect("a follower has a leader"))
}

/// The shares of the parties that rank 0 plays: the leader's and, if it is alone, the followers'.
pub fn shares(brief: &Brief, plan: &Plan, parts: &Parts, world: &World) -> Result<Vec<Model>> {
    let head = |party: usize| if party == 0 { parts.trainer.head(&plan.dataset) } else { brief.head.clone() };
    (0..if world.size() == 1 { brief.cuts.len() } else { 1 }).map(|party| brief.model(party, head(party))).collect()
}

pub fn lead<'a>(
    (brief, shares): (&'a Brief, &'a [Model]),
    plan: &'a Plan,
    parts: &'a Parts,
    world: &World,
    seat: &Seat,
    state: &State,
    index: &Index,
) -> Result<Leader<'a>> {
    let device = device_of(seat)?;
    let followers =
        (1..shares.len()).map(|party| Follower::new(party, brief, &shares[party], device)).collect::<Result<_>>()?;
    let wire = world.post().map_or(Wire::Local(followers, VecDeque::new()), Wire::Ranks);
    let learner = Learner::new(&*parts.trainer, &shares[0], &plan.dataset, &[device]);
    Leader::new(learner, plan.population(), &parts.method, brief, wire, state, index)
}

fn device_of(seat: &Seat) -> Result<Device> {
    ensure!(
        seat.devices().len() == 1,
        "split learning gives each party one device; use a rank for each GPU, and not --gpus-per-worker"
    );
    Ok(seat.devices()[0])
}
