//! A prompt with its reply, and fitting the two into one example.

use anyhow::{Result, ensure};

use super::Tokens;
use crate::model::Sequence;

pub struct Exchange {
    /// All that comes before the reply, earlier replies too.
    pub prompt: Tokens,
    pub reply: Tokens,
    /// What marks the reply's end.
    pub ending: Vec<u32>,
}

/// An exchange's tokens, each with whether it is of a reply.
pub struct Fitted {
    pub tokens: Vec<(u32, bool)>,
    pub is_cut: bool,
}

impl Exchange {
    /// The tokens that the reply has with its ending.
    pub fn reply_length(&self) -> usize {
        self.reply.length() + self.ending.len()
    }

    /// The prompt is cut as for a reply of `longest` tokens, so that two replies can share one. A reply with no prompt
    /// at all follows the `end` of a previous document.
    pub fn fit(mut self, limit: usize, longest: usize, end: u32) -> Result<Fitted> {
        // The reply gets what the prompt leaves, and up to half of the length in any case.
        let length = self.prompt.length();
        let shortest_prompt = length.min(self.prompt.fixed() + 1).max(1);
        let room = limit.saturating_sub(length.max(1)).max(limit / 2).min(limit.saturating_sub(shortest_prompt));
        let is_complete = self.reply_length() <= room;
        let is_prompt_cut = self.prompt.cut_to(limit - longest.min(room))?;
        self.reply.cut_to(room)?;
        let mut tokens = Vec::from_iter(self.prompt.0.iter().map(|token| (token.id, token.is_reply && !is_prompt_cut)));
        tokens.extend((length == 0).then_some((end, false)));
        let reply = self.reply.ids().into_iter().chain(self.ending.into_iter().filter(|_| is_complete));
        tokens.extend(reply.map(|id| (id, true)));
        ensure!(tokens[tokens.len() - 1].1, "`data.max_length` leaves no room for a response; raise it");
        Ok(Fitted { tokens, is_cut: is_prompt_cut || !is_complete })
    }
}

/// The sequence that predicts each marked token but the first, with those tokens. The last predicts nothing, and so is
/// not read.
pub fn predicting(tokens: &[(u32, bool)]) -> (Sequence, Vec<u32>) {
    let (read, targets) =
        (0..).zip(&tokens[1..]).filter(|(_, (_, is_marked))| *is_marked).map(|(before, (id, _))| (before, *id)).unzip();
    (
        Sequence {
            tokens: tokens[..tokens.len() - 1].iter().map(|(id, _)| *id).collect(),
            read,
            ..Sequence::default()
        },
        targets,
    )
}
