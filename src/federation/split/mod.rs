//! Split learning: one model cut between a leader, which has the data, the embedding and the head, and followers, which
//! have the blocks. Party 0 is the leader.

mod follower;
mod leader;
mod message;
mod packed;
mod party;
mod privacy;
mod wire;

use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::follower::{Brief, Follower};
pub use self::leader::Leader;
pub use self::message::Effort;
use self::party::Party;
pub use self::party::assemble;
use self::privacy::{EmbeddingPrivacy, LabelPrivacy};
pub use self::wire::Wire;
use super::{Algorithm, ClientSettings, Group, Population, Roster, Trained};
use crate::compute::{Descent, Rule};
use crate::model::Model;
use crate::task::{Dataset, Trainer};

/// One transformer, cut between a leader that has the data and followers that have its blocks.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SplitLearning {
    /// Each follower has the blocks from one of these numbers up to the next.
    cuts: Option<Vec<usize>>,
    /// The parts of a batch that are under way at once. If not given, it follows from the batch's tokens.
    micro_batches: Option<NonZeroUsize>,
    /// For each value that crosses between the leader and a follower.
    pub bits: Option<u8>,
    /// Send only one noisy bit of each value of the embeddings.
    embedding_privacy: Option<EmbeddingPrivacy>,
    /// Train on labels that were changed at random.
    label_privacy: Option<LabelPrivacy>,
}

impl Algorithm for SplitLearning {
    fn train(&self, _: &mut Group) -> Result<Trained> {
        bail!("split learning has no groups")
    }

    fn split(&self) -> Option<&SplitLearning> {
        Some(self)
    }

    fn fill_in(&self, client: &mut ClientSettings, _: bool) {
        client.usual_steps(10);
        client.optimizer.get_or_insert_with(Rule::adamw);
        client.decay_vectors.get_or_insert(false);
        client.schedule_steps.get_or_insert(true);
    }

    fn kept(&self, descent: &Descent) -> &'static [&'static str] {
        &party::KEPT[..=descent.buffers()]
    }

    fn roster(&self) -> Roster {
        Roster::Pooled
    }

    fn check(&self, _: &Population) -> Result<()> {
        ensure!(self.bits.is_none_or(|bits| (1..=8).contains(&bits)), "`bits` is from 1 to 8");
        Ok(())
    }
}

impl SplitLearning {
    /// Checks the task and the model, and gives the cuts for a job of this many ranks, if that is known. A process on
    /// its own plays all the parties.
    pub fn cuts(
        &self,
        trainer: &dyn Trainer,
        dataset: &Dataset,
        model: &Model,
        ranks: Option<usize>,
    ) -> Result<Vec<usize>> {
        let (blocks, followers) = (model.blocks.len(), ranks.filter(|&ranks| ranks > 1).map(|ranks| ranks - 1));
        ensure!(blocks > 0, "split learning cuts a transformer, and this model is none");
        ensure!(!trainer.objective().has_pairs(), "split learning has no reference model for dpo");
        ensure!(
            trainer.generation().is_none(),
            "split learning cannot generate; leave `task.generation` to `fedmpi evaluate`"
        );
        ensure!(
            self.label_privacy.is_none() || !dataset.classes.names.is_empty(),
            "`label_privacy` is for classes and tags; a language model's labels are its inputs"
        );
        let Some(cuts) = &self.cuts else {
            let (shared, followers) = (blocks - model.blocks_of_head(), followers.unwrap_or(1));
            ensure!(
                followers <= shared,
                "the model has {shared} blocks for {followers} followers; use {} ranks at most",
                shared + 1
            );
            return Ok((0..=followers).map(|follower| follower * shared / followers).collect());
        };
        ensure!(
            cuts.len() > 1 && cuts.is_sorted_by(|a, b| a < b) && cuts[cuts.len() - 1] <= blocks,
            "`cuts` must be two or more rising numbers, from 0 to the model's {blocks} blocks"
        );
        ensure!(
            followers.is_none_or(|followers| followers + 1 == cuts.len()),
            "its {0} `cuts` are for {0} ranks, or for one process",
            cuts.len()
        );
        Ok(cuts.clone())
    }
}
