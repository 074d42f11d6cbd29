//! Tokens that know where they came from, and so which of them may be cut.

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::{Result, ensure};

#[derive(Clone)]
pub struct Token {
    pub id: u32,
    pub bytes: Range<usize>,
    /// The placeholder that it came from, if it is not the template's or the model's own.
    pub field: Option<usize>,
    pub is_frame: bool,
    pub is_second: bool,
    /// Whether it is of an earlier reply, which the loss covers.
    pub is_reply: bool,
}

#[derive(Clone)]
pub struct Tokens(pub Vec<Token>);

impl Tokens {
    pub fn ids(&self) -> Vec<u32> {
        self.0.iter().map(|token| token.id).collect()
    }

    pub fn length(&self) -> usize {
        self.0.len()
    }

    /// How many cannot be cut.
    pub fn fixed(&self) -> usize {
        self.0.iter().filter(|token| token.field.is_none()).count()
    }

    pub fn second_segment(&self) -> Option<u32> {
        self.0.iter().position(|token| token.is_second).map(|start| start as u32)
    }

    /// Drops what the tokenizer put after the text, for text that goes on.
    pub fn open_ended(mut self) -> Self {
        if let Some(last) = self.0.iter().rposition(|token| !token.is_frame) {
            self.0.truncate(last + 1);
        }
        self
    }

    /// Takes tokens off the end of whichever field is longest, until `limit` are left. Says whether it took any.
    pub fn cut_to(&mut self, limit: usize) -> Result<bool> {
        if self.0.len() <= limit {
            return Ok(false);
        }
        ensure!(
            self.fixed() < limit,
            "`data.max_length` leaves no room beside the template's {} own tokens; raise it",
            self.fixed()
        );
        let mut lengths = Vec::new();
        for field in self.0.iter().filter_map(|token| token.field) {
            lengths.resize(lengths.len().max(field + 1), 0);
            lengths[field] += 1;
        }
        let mut kept: Vec<usize> = lengths.clone();
        for _ in limit..self.0.len() {
            // Ties fall as in transformers' `longest_first`.
            let longest = (0..kept.len()).max_by_key(|&field| (kept[field], Reverse(lengths[field]), Reverse(field)));
            kept[longest.expect("some tokens may be cut")] -= 1;
        }
        self.0.retain(|token| {
            token.field.is_none_or(|field| kept[field].checked_sub(1).map(|left| kept[field] = left).is_some())
        });
        Ok(true)
    }
}
