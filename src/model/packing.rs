//! A group's sequences laid end to end, `[clients, tokens]`, and padded only to the client with the most tokens.

use serde::{Deserialize, Serialize};
use tch::{Device, Tensor};

use super::layers::{Angles, Plan, Rotary, Span};
use crate::compute::upload;

/// Tokens that attend to each other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    /// Where the second text of a pair starts, for a model that embeds segments.
    pub second_segment: Option<u32>,
    /// The positions whose outputs the loss reads, ascending.
    pub read: Vec<u32>,
}

/// What a model of text takes, and how its tokens see each other.
#[derive(Clone, Default)]
pub struct Geometry {
    pub vocabulary: usize,
    /// The length of the longest sequence that it can read.
    pub positions: usize,
    /// Whether a token sees only those up to itself.
    pub causal: bool,
    /// How many tokens, itself included, a causal token sees.
    pub(super) window: Option<usize>,
    pub(super) rotary: Option<Rotary>,
}

/// Which tokens attention computes outputs for.
#[derive(Clone, Copy, PartialEq)]
pub enum Queries {
    All,
    Read,
}

pub struct Packing {
    pub tokens: Tensor,
    pub(super) positions: Tensor,
    pub(super) segments: Tensor,
    /// For each of `[clients, read positions]`, flattened: its row among the flattened tokens.
    read: Tensor,
    plans: [Plan; 2],
    angles: Option<[Angles; 2]>,
}

impl Packing {
    pub fn new(clients: &[Vec<&Sequence>], geometry: &Geometry, device: Device) -> Self {
        let most = |count: fn(&Sequence) -> usize| {
            clients.iter().map(|sequences| sequences.iter().copied().map(count).sum()).max().unwrap_or(0)
        };
        let (width, read_width): (usize, usize) =
            (most(|sequence| sequence.tokens.len()), most(|sequence| sequence.read.len()));
        let [mut tokens, mut positions, mut segments] = [(); 3].map(|()| vec![0; clients.len() * width]);
        let mut read = vec![0; clients.len() * read_width];
        let (mut all_spans, mut read_spans) = (Vec::new(), Vec::new());
        for (client, sequences) in clients.iter().enumerate() {
            let (mut start, mut read_start) = (client * width, client * read_width);
            // Filling reads the client's own first token, so that a diverged client cannot spoil another.
            read[read_start..][..read_width].fill(start as i64);
            for sequence in sequences {
                let length = sequence.tokens.len();
                for (position, &token) in sequence.tokens.iter().enumerate() {
                    tokens[start + position] = i64::from(token);
                    positions[start + position] = position as i64;
                    segments[start + position] =
                        i64::from(sequence.second_segment.is_some_and(|second| position as u32 >= second));
                }
                for (slot, &position) in read[read_start..].iter_mut().zip(&sequence.read) {
                    *slot = start as i64 + i64::from(position);
                }
                let keys = start..start + length;
                all_spans.push(Span {
                    first_query: start,
                    positions: (0..length as u32).collect(),
                    keys: keys.clone(),
                });
                read_spans.push(Span { first_query: read_start, positions: sequence.read.clone(), keys });
                start += length;
                read_start += sequence.read.len();
            }
        }
        let [tokens, positions, segments] =
            [tokens, positions, segments].map(|ids| upload(&ids, &[clients.len() as i64, -1], device));
        let plans = [(all_spans, width), (read_spans, read_width)]
            .map(|(spans, width)| Plan::new(spans, [clients.len(), width], geometry, device));
        let mut packing = Self { tokens, positions, segments, read: upload(&read, &[-1], device), plans, angles: None };
        packing.angles = geometry.rotary.as_ref().map(|rotary| {
            let positions = packing.positions.unsqueeze(2);
            [rotary.angles(&positions), rotary.angles(&packing.read_rows(&positions))]
        });
        packing
    }

    /// From `[clients, tokens, width]` to `[clients, read positions, width]`.
    pub fn read_rows(&self, x: &Tensor) -> Tensor {
        let (clients, _, width) = x.size3().expect("token features have three dimensions");
        x.reshape([-1, width]).index_select(0, &self.read).view([clients, -1, width])
    }

    pub(super) fn rows(&self, x: &Tensor, queries: Queries) -> Tensor {
        if queries == Queries::Read { self.read_rows(x) } else { x.shallow_clone() }
    }

    pub(super) fn plan(&self, queries: Queries) -> &Plan {
        &self.plans[queries as usize]
    }

    pub(super) fn angles(&self, queries: Queries) -> Option<&Angles> {
        self.angles.as_ref().map(|angles| &angles[queries as usize])
    }
}
