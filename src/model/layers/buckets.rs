//! Attention by libtorch's operators, which need sequences side by side.
//!
//! Sequences of like length share a bucket, and are padded only to its longest.

use std::cell::OnceCell;
use std::cmp::Reverse;

use tch::{Device, Kind, Tensor};

use super::Span;
use crate::compute::{Dropout, multiply, upload};

/// In 16 bits on a CPU, plain products beat the fused kernel until the weights of all pairs take too much memory.
const LONGEST_UNFUSED: i64 = 512;

/// Sequences that attend in one call.
struct Bucket {
    sequences: i64,
    queries: i64,
    keys: i64,
    /// For each query, `[sequences, 1, queries, 1]`: the first key that it sees, and the one after its last.
    bounds: [Tensor; 2],
    shape: Sight,
    mask: OnceCell<Tensor>,
}

/// The pattern of a bucket's mask, where libtorch has a faster way than reading it.
#[derive(Clone, Copy, PartialEq)]
enum Sight {
    Everything,
    Triangle,
    Other,
}

impl Bucket {
    /// What to add to the scores, `[sequences, 1, queries, keys]`. All layers share it.
    fn mask(&self, kind: Kind) -> &Tensor {
        self.mask.get_or_init(|| {
            let [first, end] = &self.bounds;
            let keys = Tensor::arange(self.keys, (Kind::Int64, first.device()));
            keys.ge_tensor(first).logical_and(&keys.lt_tensor(end)).to_kind(kind).log()
        })
    }
}

pub struct Buckets {
    buckets: Vec<Bucket>,
    /// For each slot of the buckets in turn, its packed row.
    query_rows: Tensor,
    key_rows: Tensor,
    /// For each packed query, its slot.
    slots: Tensor,
    clients: i64,
}

impl Buckets {
    /// `width` is the number of packed queries for each client.
    pub fn new(spans: &[Span], [clients, width]: [usize; 2], device: Device) -> Self {
        let mut spans = Vec::from_iter(spans);
        spans.sort_by_key(|span| Reverse(span.keys.len()));
        let (mut query_rows, mut key_rows, mut slots) = (Vec::new(), Vec::new(), vec![None; clients * width]);
        let (mut rest, mut buckets) = (&spans[..], Vec::new());
        while let Some(members) = rest.split_off(..bucket_size(rest, device)).filter(|members| !members.is_empty()) {
            let queries = members.iter().map(|span| span.sights.len()).max().unwrap_or(0);
            let keys = members[0].keys.len();
            let (mut firsts, mut ends) = (Vec::new(), Vec::new());
            let (mut is_everything, mut is_triangle) = (true, queries == keys);
            for span in members {
                // Filling repeats the sequence's last row. Its outputs are never read, and its keys are never seen.
                key_rows.extend((0..keys).map(|key| i64::from(span.keys[key.min(span.keys.len() - 1)])));
                for slot in 0..queries {
                    let query = slot.min(span.sights.len() - 1);
                    let [first, end] = [span.sights[query].start, span.sights[query].end].map(|bound| bound as usize);
                    if query == slot {
                        slots[span.first_query + query] = Some(query_rows.len() as i64);
                        is_everything &= (first, end) == (0, keys);
                        is_triangle &= (first, end) == (0, slot + 1);
                    }
                    query_rows.push((span.first_query + query) as i64);
                    firsts.push(first as i64);
                    ends.push(end as i64);
                }
            }
            let [sequences, queries, keys] = [members.len(), queries, keys].map(|count| count as i64);
            let bounds = [firsts, ends].map(|bound| upload(&bound, &[sequences, 1, queries, 1], device));
            let shape = match (is_everything, is_triangle) {
                (true, _) => Sight::Everything,
                (_, true) => Sight::Triangle,
                _ => Sight::Other,
            };
            buckets.push(Bucket { sequences, queries, keys, bounds, shape, mask: OnceCell::new() });
        }
        // Packed filling takes a row of its own client, so that a diverged client cannot spoil another.
        let of_client = |own: &[Option<i64>]| Vec::from_iter(own.iter().map(|slot| slot.or(own[0]).unwrap_or(0)));
        let slots: Vec<i64> = slots.chunks(width).flat_map(of_client).collect();
        let [query_rows, key_rows, slots] = [query_rows, key_rows, slots].map(|rows| upload(&rows, &[-1], device));
        Self { buckets, query_rows, key_rows, slots, clients: clients as i64 }
    }

    /// As [`super::Plan::attend`].
    pub fn attend(
        &self,
        [query, key, value]: [&Tensor; 3],
        head_width: i64,
        dropout: Option<(&Dropout, &Tensor)>,
    ) -> Tensor {
        let (query, [key, value]) = (self.queries(query, head_width), [key, value].map(|x| self.keys(x, head_width)));
        let dropout = dropout.map(|(dropout, keys)| (dropout, self.queries(keys, 1)));
        let attend = |(index, bucket): (usize, &Bucket)| {
            let dropout = dropout.as_ref().map(|(dropout, keys)| (*dropout, &keys[index]));
            attend([&query[index], &key[index], &value[index]], bucket, dropout)
        };
        self.pack(&Vec::from_iter(self.buckets.iter().enumerate().map(attend)))
    }

    /// From `[clients, rows, heads * head_width]` to `[sequences, heads, queries, head_width]` for each bucket.
    fn queries(&self, x: &Tensor, head_width: i64) -> Vec<Tensor> {
        self.unpack(x, &self.query_rows, head_width, |bucket| bucket.queries)
    }

    /// As [`Self::queries`], for keys and values.
    fn keys(&self, x: &Tensor, head_width: i64) -> Vec<Tensor> {
        self.unpack(x, &self.key_rows, head_width, |bucket| bucket.keys)
    }

    /// The inverse of [`Self::queries`].
    fn pack(&self, outputs: &[Tensor]) -> Tensor {
        let rows: Vec<Tensor> =
            outputs.iter().map(|output| output.transpose(1, 2).flatten(2, 3).flatten(0, 1)).collect();
        let rows = if let [only] = &rows[..] { only.shallow_clone() } else { Tensor::cat(&rows, 0) };
        rows.index_select(0, &self.slots).unflatten(0, [self.clients, -1])
    }

    fn unpack(&self, x: &Tensor, rows: &Tensor, head_width: i64, length: fn(&Bucket) -> i64) -> Vec<Tensor> {
        let sizes: Vec<i64> = self.buckets.iter().map(|bucket| bucket.sequences * length(bucket)).collect();
        let gathered = x.flatten(0, 1).index_select(0, rows);
        let parts = if sizes.len() == 1 { vec![gathered] } else { gathered.split_with_sizes(sizes, 0) };
        let heads = |(part, bucket): (Tensor, &Bucket)| {
            part.view([bucket.sequences, length(bucket), -1, head_width]).transpose(1, 2)
        };
        parts.into_iter().zip(&self.buckets).map(heads).collect()
    }
}

/// How many of these spans, longest first, to take before their padding costs more than another call would.
fn bucket_size(spans: &[&Span], device: Device) -> usize {
    let pairs_worth_a_call = if device == Device::Cpu { 2_000 } else { 1_000_000 };
    let (mut queries, mut needed) = (0, 0);
    let fits = |(taken, span): &(usize, &&Span)| {
        queries = span.sights.len().max(queries);
        needed += span.sights.len() * span.keys.len();
        (taken + 1) * queries * spans[0].keys.len() - needed <= pairs_worth_a_call
    };
    spans.iter().enumerate().take_while(fits).count()
}

/// Each tensor is `[sequences, heads, rows, head_width]`.
fn attend([query, key, value]: [&Tensor; 3], bucket: &Bucket, dropout: Option<(&Dropout, &Tensor)>) -> Tensor {
    let (_, heads, _, head_width) = query.size4().expect("queries have four dimensions");
    // libtorch's fp32 kernel for GPUs does not take grouped queries.
    let [key, value] = [key, value].map(|x| match heads / x.size()[1] {
        1 => x.shallow_clone(),
        sharing => x.unsqueeze(2).expand([-1, -1, sharing, -1, -1], false).flatten(1, 2),
    });
    // The fused kernels would draw their dropout masks from libtorch's global generator.
    if dropout.is_none() && (query.device() != Device::Cpu || bucket.keys > LONGEST_UNFUSED) {
        let mask = (bucket.shape == Sight::Other).then(|| bucket.mask(query.kind()));
        let is_causal = bucket.shape == Sight::Triangle;
        return Tensor::scaled_dot_product_attention(query, &key, &value, mask, 0.0, is_causal, None, false);
    }
    let scores = multiply(&(query * (head_width as f64).powf(-0.5)), &key.transpose(2, 3));
    let weights =
        if bucket.shape == Sight::Everything { scores } else { scores + bucket.mask(query.kind()) }.softmax(-1, None);
    match dropout {
        Some((dropout, row_keys)) => multiply(&dropout.attention(&weights, row_keys), &value),
        None => multiply(&weights, &value),
    }
}
