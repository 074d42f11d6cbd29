//! What the model that a run started from makes of each pair. That never changes, so it is computed once.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;

use super::{Evaluator, Example, Learner, Pick};
use crate::compute::{Frozen, Plain, download};
use crate::data::Split;

/// Each split's examples are known by their numbers.
type Name = (usize, usize);

const SPLITS: [Split; 3] = [Split::Train, Split::Validation, Split::Test];

pub struct Reference {
    weights: Plain,
    known: RefCell<HashMap<Name, f32>>,
}

impl Reference {
    /// `None` unless the task has pairs.
    pub fn new(learner: &Learner, frozen: &Frozen) -> Result<Option<Self>> {
        let (model, device) = (learner.model, learner.device);
        let weights = || anyhow::Ok(Plain::new(&model.layout, frozen, &model.starting_values()?.to(device)));
        learner
            .trainer
            .objective()
            .has_pairs()
            .then(|| Ok(Self { weights: weights()?, known: RefCell::default() }))
            .transpose()
    }

    /// Takes what other workers, or earlier jobs, found for training examples.
    pub fn learn(&self, leads: &[(u32, f32)]) {
        self.known
            .borrow_mut()
            .extend(leads.iter().map(|&(number, lead)| ((Split::Train as usize, number as usize), lead)));
    }

    /// Sets each pick's first lead, and gives those of training examples that it had to compute.
    pub fn fill(&self, learner: &Learner, evaluator: &Evaluator, mut picks: Vec<&mut Pick>) -> Vec<(u32, f32)> {
        let name_of = |example: &Example| {
            SPLITS
                .into_iter()
                .find_map(|split| Some((split as usize, learner.dataset.examples.get(split).element_offset(example)?)))
        };
        // An attacker's own copy of an example has no name, and is not remembered.
        let (mut known, mut leads) = (self.known.borrow_mut(), HashMap::<*const Example, f32>::new());
        let mut unknown: Vec<Pick> = Vec::new();
        for pick in &picks {
            let lead = name_of(pick.example).and_then(|name| known.get(&name));
            if leads.insert(pick.example, lead.copied().unwrap_or_default()).or(lead.copied()).is_none() {
                unknown.push(**pick);
            }
        }
        let mut found = Vec::new();
        for places in evaluator.batches(learner, &unknown) {
            let batch = [Vec::from_iter(places.iter().map(|&place| unknown[place]))];
            let computed = learner
                .drive(&batch, &self.weights, false, |scoring, features| download::<f32>(&scoring.leads(features)));
            for (pick, lead) in batch[0].iter().zip(computed) {
                leads.insert(pick.example, lead);
                known.extend(name_of(pick.example).map(|name| (name, lead)));
                found.extend(
                    name_of(pick.example)
                        .filter(|name| name.0 == Split::Train as usize)
                        .map(|name| (name.1 as u32, lead)),
                );
            }
        }
        picks.iter_mut().for_each(|pick| pick.first_lead = leads[&std::ptr::from_ref(pick.example)]);
        found
    }
}
