//! The keys and values of the tokens so far, so that each further token costs one row.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use tch::{Device, Tensor};

use crate::compute::{attend_to_cached, has_own_kernels, upload};
use crate::model::{Geometry, Packing};

/// A sequence has one row of the cache.
pub struct Cache {
    rows: usize,
    positions: usize,
    /// By block: keys and values, each `[rows, positions, width]`.
    blocks: RefCell<BTreeMap<usize, [Tensor; 2]>>,
}

impl Cache {
    pub fn new(rows: usize, positions: usize) -> Self {
        Self { rows, positions, blocks: RefCell::default() }
    }

    /// For a pass over whole sequences, which take the rows from `first_row` on.
    pub fn filling(&self, packing: &Packing, first_row: usize, device: Device) -> Recall<'_> {
        let slots =
            packing.keys.iter().zip(first_row..).flat_map(|(keys, row)| (0..keys.len()).map(move |at| (row, at)));
        let sources = Vec::from_iter(packing.keys.iter().flatten().map(|&row| i64::from(row)));
        Recall {
            cache: self,
            slots: self.slots(slots, device),
            purpose: Purpose::Filling(upload(&sources, &[-1], device)),
        }
    }

    /// For a pass over one more token, at its position, for each of the first rows.
    pub fn continuing(&self, positions: &[usize], geometry: &Geometry, device: Device) -> Recall<'_> {
        let seen =
            |position: &usize| geometry.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1;
        let slots = self.slots(positions.iter().copied().enumerate(), device);
        Recall {
            cache: self,
            slots,
            purpose: Purpose::Continuing(positions.iter().map(seen).collect(), RefCell::default()),
        }
    }

    /// Gives a row among the first to each sequence that goes on from one of `parents`, and moves as few as it can.
    /// Their first `length` positions count.
    pub fn hand_down(&self, parents: &[usize], length: usize) -> Vec<usize> {
        let mut is_free = vec![true; parents.len()];
        let kept: Vec<bool> =
            parents.iter().map(|&parent| is_free.get_mut(parent).is_some_and(std::mem::take)).collect();
        let mut free = (0..parents.len()).filter(|&row| is_free[row]);
        let row_of = |(&parent, is_kept): (&usize, bool)| if is_kept { Some(parent) } else { free.next() };
        let rows: Vec<usize> = parents.iter().zip(kept).filter_map(row_of).collect();

        let moves = parents.iter().zip(&rows).filter(|(parent, row)| parent != row);
        let (from, to): (Vec<i64>, Vec<i64>) = moves.map(|(&parent, &row)| (parent as i64, row as i64)).unzip();
        for stored in self.blocks.borrow().values().flatten().filter(|_| !from.is_empty()) {
            let ([from, to], mut used) =
                ([&from, &to].map(|rows| upload(rows, &[-1], stored.device())), stored.narrow(1, 0, length as i64));
            drop(used.index_copy_(0, &to, &used.index_select(0, &from)));
        }
        rows
    }

    fn slots(&self, places: impl Iterator<Item = (usize, usize)>, device: Device) -> Tensor {
        upload(&Vec::from_iter(places.map(|(row, position)| (row * self.positions + position) as i64)), &[-1], device)
    }
}

/// One pass's use of a cache.
pub struct Recall<'a> {
    cache: &'a Cache,
    /// Where the pass's keys go, among a block's flattened rows and positions.
    slots: Tensor,
    purpose: Purpose,
}

enum Purpose {
    /// The pass's key for each slot.
    Filling(Tensor),
    /// The positions that each row sees, and those as a mask, once a block has needed it.
    Continuing(Vec<Range<usize>>, RefCell<Option<Tensor>>),
}

impl Recall<'_> {
    pub fn is_continuing(&self) -> bool {
        matches!(self.purpose, Purpose::Continuing(..))
    }

    /// Takes a block's keys and values, each `[1, rows, width]`.
    pub fn store(&self, block: usize, new: [&Tensor; 2]) {
        let (Cache { rows, positions, blocks }, like) = (self.cache, new[0]);
        let (shape, options) = ([*rows as i64, *positions as i64, like.size()[2]], (like.kind(), like.device()));
        // What a mask hides must still be finite.
        let make =
            |()| if has_own_kernels(like) { Tensor::empty(shape, options) } else { Tensor::zeros(shape, options) };
        for (stored, new) in blocks.borrow_mut().entry(block).or_insert_with(|| [(); 2].map(make)).iter().zip(new) {
            let new = match &self.purpose {
                Purpose::Filling(sources) => new.get(0).index_select(0, sources),
                Purpose::Continuing(..) => new.get(0),
            };
            drop(stored.flatten(0, 1).index_copy_(0, &self.slots, &new));
        }
    }

    /// Stores the new tokens' keys and values, and gives the tokens' attention over all that is stored.
    pub fn attend(&self, block: usize, [query, key, value]: [&Tensor; 3], head_width: i64) -> Tensor {
        let Purpose::Continuing(seen, mask) = &self.purpose else { panic!("whole sequences attend to themselves") };
        self.store(block, [key, value]);
        let (blocks, rows) = (self.cache.blocks.borrow(), seen.len() as i64);
        let stored = blocks[&block].each_ref();
        if has_own_kernels(query) {
            return attend_to_cached(&query.get(0).contiguous(), stored, seen, head_width as usize).unsqueeze(0);
        }
        let length = seen.iter().map(|own| own.end).max().unwrap_or(0);
        let make_mask = || {
            let is_seen = Vec::from_iter(seen.iter().flat_map(|own| (0..length).map(|at| own.contains(&at))));
            upload(&is_seen, &[rows, 1, 1, -1], query.device()).to_kind(query.kind()).log()
        };
        let [keys, values] = stored.map(|all| {
            all.narrow(0, 0, rows).narrow(1, 0, length as i64).unflatten(2, [-1, head_width]).transpose(1, 2)
        });
        // The heads that share a key head are its queries.
        let queries = query.reshape([rows, keys.size()[1], -1, head_width]);
        let mut mask = mask.borrow_mut();
        let mask = Some(&*mask.get_or_insert_with(make_mask));
        Tensor::scaled_dot_product_attention(&queries, &keys, &values, mask, 0.0, false, None, false)
            .reshape([1, rows, -1])
    }
}
