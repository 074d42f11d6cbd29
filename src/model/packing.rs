//! A group's sequences laid end to end, `[clients, tokens]`, and padded only to the client with the most tokens.

use std::ops::Range;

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
    /// For a causal model: how many tokens come before `tokens`. They are the first of the sequence before this one,
    /// and are computed once for both.
    #[serde(default)]
    pub borrowed: u32,
}

/// What a model of text takes, and how its tokens see each other.
#[derive(Clone, Default)]
pub struct Geometry {
    pub vocabulary: usize,
    /// The length of the longest sequence that it can read.
    pub positions: usize,
    /// Whether a token sees only those up to itself.
    pub causal: bool,
    /// Whether sequences that start alike may have that start computed once.
    pub(super) lends: bool,
    /// How many tokens, itself included, a causal token sees.
    pub(super) window: Option<usize>,
    pub(super) rotary: Option<Rotary>,
    /// The positions before each sequence that prefix tuning has keys for.
    pub(super) prefix: usize,
    /// Whether a text is cut into documents at its end tokens, and nothing is seen across them.
    pub restarts: bool,
    /// The tokens that prompt tuning puts before each sequence.
    pub(super) prompt: usize,
    /// Whether what is read is the very first position, a prompt's too.
    pub(super) reads_first: bool,
}

impl Geometry {
    /// The rows of activations that a sequence takes.
    pub fn rows(&self, sequence: &Sequence) -> usize {
        sequence.tokens.len() + if sequence.borrowed == 0 { self.prompt } else { 0 }
    }

    /// The keys that the query at this position sees, of a sequence that has `keys`.
    fn sight(&self, position: usize, keys: usize) -> Range<u32> {
        let end = if self.causal { position + 1 } else { keys };
        self.window.map_or(0, |window| end.saturating_sub(window)) as u32..end as u32
    }

    /// The position of a text's first token.
    pub(super) fn first_position(&self) -> usize {
        self.prefix + self.prompt
    }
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
    pub(super) prompt: usize,
    /// For each sequence, the rows that it sees among the flattened keys. A client's keys start with the prefix's.
    pub(super) keys: Vec<Vec<u32>>,
    /// For each of `[clients, read positions]`, flattened: its row among the flattened tokens.
    read: Tensor,
    plans: Option<[Plan; 2]>,
    angles: Option<[Angles; 2]>,
}

impl Packing {
    /// As [`Self::new`], but what a sequence starts with like the one before it, such as a template's opening, has its
    /// rows once. That is right unless each row has a dropout mask of its own.
    pub fn sharing(clients: &[Vec<&Sequence>], geometry: &Geometry, device: Device) -> Self {
        if !geometry.lends {
            return Self::new(clients, geometry, device);
        }
        let shortened = Vec::from_iter(clients.iter().map(|sequences| borrowing(sequences)));
        Self::new(&Vec::from_iter(shortened.iter().map(Vec::from_iter)), geometry, device)
    }

    pub fn new(clients: &[Vec<&Sequence>], geometry: &Geometry, device: Device) -> Self {
        let most = |count: &dyn Fn(&Sequence) -> usize| {
            clients.iter().map(|sequences| sequences.iter().copied().map(count).sum()).max().unwrap_or(0)
        };
        let (width, read_width): (usize, usize) =
            (most(&|sequence| geometry.rows(sequence)), most(&|sequence| sequence.read.len()));
        let [mut tokens, mut positions, mut segments] = [(); 3].map(|()| vec![0; clients.len() * width]);
        let mut read = vec![0; clients.len() * read_width];
        let (mut all_spans, mut read_spans) = (Vec::<Span>::new(), Vec::new());
        for (client, sequences) in clients.iter().enumerate() {
            let (mut start, mut read_start) = (client * width, client * read_width);
            // Filling reads the client's own first token, so that a diverged client cannot spoil another.
            read[read_start..][..read_width].fill(start as i64);
            let key_row = |row: usize| (row + (client + 1) * geometry.prefix) as u32;
            for sequence in sequences {
                let mut keys: Vec<u32> = match sequence.borrowed as usize {
                    0 => (key_row(client * width) - geometry.prefix as u32..key_row(client * width)).collect(),
                    borrowed => all_spans[all_spans.len() - 1].keys[..geometry.first_position() + borrowed].to_vec(),
                };

                let (first, length) = (keys.len(), geometry.rows(sequence));
                let prompt = length - sequence.tokens.len();
                keys.extend((start..start + length).map(key_row));
                positions[start..][..length]
                    .iter_mut()
                    .zip(first as i64..)
                    .for_each(|(slot, position)| *slot = position);
                for (place, (&token, row)) in sequence.tokens.iter().zip(start + prompt..).enumerate() {
                    tokens[row] = i64::from(token);
                    segments[row] = i64::from(sequence.second_segment.is_some_and(|second| place as u32 >= second));
                }
                let own_read =
                    sequence.read.iter().map(|&place| place as usize + if geometry.reads_first { 0 } else { prompt });
                read[read_start..]
                    .iter_mut()
                    .zip(own_read.clone())
                    .for_each(|(slot, place)| *slot = (start + place) as i64);
                let sight = |place: usize| geometry.sight(first + place, keys.len());
                read_spans.push(Span {
                    first_query: read_start,
                    sights: own_read.map(sight).collect(),
                    keys: keys.clone(),
                });
                all_spans.push(Span { first_query: start, sights: (0..length).map(sight).collect(), keys });
                start += length;
                read_start += sequence.read.len();
            }
        }
        let keys = all_spans.iter().map(|span| span.keys.clone()).collect();
        let plans = [(all_spans, width), (read_spans, read_width)]
            .map(|(spans, width)| Plan::new(spans, [clients.len(), width], device));
        Self {
            keys,
            plans: Some(plans),
            ..Self::of_rows([tokens, positions, segments], &read, clients.len(), geometry, device)
        }
    }

    /// One more token for each of some sequences, whose earlier keys a cache has.
    pub(super) fn continuing(tokens: Vec<i64>, positions: Vec<i64>, geometry: &Geometry, device: Device) -> Self {
        let (segments, read) = (vec![0; tokens.len()], Vec::from_iter(0..tokens.len() as i64));
        Self::of_rows([tokens, positions, segments], &read, 1, geometry, device)
    }

    fn of_rows(ids: [Vec<i64>; 3], read: &[i64], clients: usize, geometry: &Geometry, device: Device) -> Self {
        let [tokens, positions, segments] = ids.map(|ids| upload(&ids, &[clients as i64, -1], device));
        let (read, prompt) = (upload(read, &[-1], device), geometry.prompt);
        let mut packing =
            Self { tokens, positions, segments, prompt, keys: Vec::new(), read, plans: None, angles: None };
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
        &self.plans.as_ref().expect("without a cache, sequences are whole")[queries as usize]
    }

    pub(super) fn angles(&self, queries: Queries) -> Option<&Angles> {
        self.angles.as_ref().map(|angles| &angles[queries as usize])
    }
}

/// Each sequence without the start that it has in common with the one before it, up to its first position that is read.
fn borrowing(sequences: &[&Sequence]) -> Vec<Sequence> {
    let mut before: Vec<u32> = Vec::new();
    let shorten = |&sequence: &&Sequence| {
        let Sequence { tokens, read, borrowed, .. } = sequence;
        let unread = &tokens[..read.first().map_or(0, |&first| first as usize)];
        let common = unread.iter().zip(&before[*borrowed as usize..]).take_while(|(own, lent)| own == lent).count();
        before.splice(*borrowed as usize.., tokens.iter().copied());
        Sequence {
            tokens: tokens[common..].to_vec(),
            read: read.iter().map(|place| place - common as u32).collect(),
            borrowed: borrowed + common as u32,
            second_segment: None,
        }
    };
    sequences.iter().map(shorten).collect()
}
