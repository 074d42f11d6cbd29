//! Attention over packed sequences on a CPU, a block of queries at a time.
//!
//! A block meets only the keys that it sees, and its weights stay in cache. They are not kept: the backward pass
//! computes them again, as in Dao et al. (2022).

use std::ops::Range;
use std::rc::Rc;

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use multiversion::multiversion;
use tch::Tensor;

use super::dropout::{Dropout, Mask};
use super::lanes::exponential;
use super::libtorch::{attach_backward, parallel_for};
use super::matmul::Matrices;

/// Queries in a block: a whole number of faer's tiles, and few enough to follow a causal mask's edge.
const BLOCK: usize = 48;

/// One key's value for each query of a block.
type Line = [f32; BLOCK];

/// One sequence's queries and keys, each a run of rows that no other sequence has.
pub struct Scope {
    pub first_query: usize,
    pub first_key: usize,
    /// For each query, the keys that it sees. Neither end falls from one query to the next.
    pub sights: Vec<Range<u32>>,
}

/// Each tensor is `[rows, heads * head_width]`; keys and values may have fewer heads. A row of no scope gives zeros.
pub fn attend(
    inputs: [&Tensor; 3],
    scopes: &Rc<[Scope]>,
    head_width: usize,
    dropout: Option<(&Dropout, &Tensor)>,
) -> Tensor {
    let [heads, key_heads, _] = inputs.map(|input| input.size()[1] as usize / head_width);
    let longest = scopes.iter().filter_map(|scope| Some(scope.sights.last()?.end as usize)).max().unwrap_or(0);
    let mask = dropout.map(|(dropout, row_keys)| dropout.of_attention(row_keys, longest * heads));
    let work =
        Work { inputs: inputs.map(Tensor::detach), scopes: Rc::clone(scopes), heads, key_heads, head_width, mask };
    attach_backward(work.forward(), inputs, move |gradient| work.backward(gradient).map(Some))
}

struct Work {
    inputs: [Tensor; 3],
    scopes: Rc<[Scope]>,
    heads: usize,
    key_heads: usize,
    head_width: usize,
    mask: Option<Mask>,
}

/// Some queries of one head, with all the keys that any of them sees.
struct Block<'a> {
    /// Rows and columns.
    queries: [Range<usize>; 2],
    keys: [Range<usize>; 2],
    /// For each query: the first of those keys that it sees, and the one after its last.
    bounds: [[i32; BLOCK]; 2],
    /// With the queries' dropout keys, the place of the first key's, and the step to the next one's.
    mask: Option<(&'a Mask, [i32; BLOCK], [usize; 2])>,
    scale: f32,
}

impl Work {
    fn forward(&self) -> Tensor {
        let output = zeros_like(&self.inputs[0]);
        let [query, key, value, outputs] = [&self.inputs[0], &self.inputs[1], &self.inputs[2], &output].map(rows_of);
        // SAFETY: blocks lie within the tensors, and each has rows and columns of the output to itself.
        self.for_each_block(|block, [weights, _]| unsafe {
            block.weigh(query.read(0, &block.queries), key.read(0, &block.keys), weights);
            drop_some(block, weights);
            block.mix(outputs.write(0, &block.queries), weights, value.read(0, &block.keys));
        });
        output
    }

    fn backward(&self, gradient: &Tensor) -> [Tensor; 3] {
        let (gradients, gradient) = (self.inputs.each_ref().map(zeros_like), gradient.contiguous());
        let ([query, key, value], gradient) = (self.inputs.each_ref().map(rows_of), rows_of(&gradient));
        let [of_query, of_key, of_value] = gradients.each_ref().map(rows_of);
        // SAFETY: as above; the blocks that share keys are on one thread.
        self.for_each_block(|block, [weights, slopes]| unsafe {
            let (query, key) = (query.read(0, &block.queries), key.read(0, &block.keys));
            let gradient = gradient.read(0, &block.queries);
            block.weigh(query, key, weights);
            block.compare(slopes, gradient, value.read(0, &block.keys), 1.0);
            drop_some(block, slopes);
            pass_through_softmax(weights, slopes, block.scale);
            drop_some(block, weights);
            block.mix(of_query.write(0, &block.queries), slopes, key);
            matmul(of_key.write(0, &block.keys), Accum::Add, block.matrix(slopes), query, 1.0, Par::Seq);
            matmul(of_value.write(0, &block.keys), Accum::Add, block.matrix(weights), gradient, 1.0, Par::Seq);
        });
        gradients
    }

    /// `job` also gets two buffers, with a line for each of the block's keys.
    fn for_each_block(&self, job: impl Fn(&Block, [&mut [Line]; 2]) + Sync) {
        let (&Self { heads, key_heads, head_width, ref mask, .. }, scopes) = (self, &self.scopes[..]);
        let (sharing, columns) = (heads / key_heads, |head: usize| head * head_width..(head + 1) * head_width);
        parallel_for(scopes.len() * key_heads, |index| {
            // Threads take runs of indices, and each run should have sequences of every length.
            let (Scope { first_query, first_key, sights }, key_head) =
                (&scopes[index % scopes.len()], index / scopes.len());
            let mut buffers = [Vec::new(), Vec::new()];
            for head in key_head * sharing..(key_head + 1) * sharing {
                for (sights, first_query) in sights.chunks(BLOCK).zip((*first_query..).step_by(BLOCK)) {
                    let [first, end] = [sights[0].start, sights[sights.len() - 1].end].map(|key| key as usize);
                    let own = |query: usize| query.min(sights.len() - 1);
                    let bound = |of: fn(&Range<u32>) -> u32| {
                        std::array::from_fn(|at| (of(&sights[own(at)]) as usize - first) as i32)
                    };
                    let row_keys = |mask: &Mask| std::array::from_fn(|at| mask.rows[first_query + own(at)]);
                    let block = Block {
                        queries: [first_query..first_query + sights.len(), columns(head)],
                        keys: [first_key + first..first_key + end, columns(key_head)],
                        bounds: [bound(|sight| sight.start), bound(|sight| sight.end)],
                        mask: mask.as_ref().map(|mask| (mask, row_keys(mask), [first * heads + head, heads])),
                        scale: (head_width as f32).powf(-0.5),
                    };
                    buffers.iter_mut().for_each(|lines| lines.resize(lines.len().max(end - first), [0.0; BLOCK]));
                    job(&block, buffers.each_mut().map(|lines| &mut lines[..end - first]));
                }
            }
        });
    }
}

impl Block<'_> {
    fn weigh(&self, queries: MatRef<f32>, keys: MatRef<f32>, weights: &mut [Line]) {
        self.compare(weights, queries, keys, self.scale);
        softmax(weights, &self.bounds);
    }

    /// The product of each of `keys` with each of `queries`.
    fn compare(&self, lines: &mut [Line], queries: MatRef<f32>, keys: MatRef<f32>, scale: f32) {
        let all = MatMut::from_row_major_slice_mut(lines.as_flattened_mut(), keys.nrows(), BLOCK);
        matmul(all.subcols_mut(0, queries.nrows()), Accum::Replace, keys, queries.transpose(), scale, Par::Seq);
    }

    /// For each query, the sum of the keys' `rows` by its weights.
    fn mix(&self, target: MatMut<f32>, weights: &[Line], rows: MatRef<f32>) {
        matmul(target, Accum::Replace, self.matrix(weights).transpose(), rows, 1.0, Par::Seq);
    }

    /// `[keys, queries]`.
    fn matrix<'l>(&self, lines: &'l [Line]) -> MatRef<'l, f32> {
        MatRef::from_row_major_slice(lines.as_flattened(), lines.len(), BLOCK).subcols(0, self.queries[0].len())
    }
}

/// Down each column, over the lines within its bounds. The others become zero.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn softmax(lines: &mut [Line], bounds: &[[i32; BLOCK]; 2]) {
    let (mut largest, mut sums) = ([f32::MIN; BLOCK], [0.0; BLOCK]);
    for (line, key) in lines.iter_mut().zip(0..) {
        for at in 0..BLOCK {
            line[at] = if (bounds[0][at] <= key) & (key < bounds[1][at]) { line[at] } else { f32::NEG_INFINITY };
            largest[at] = if line[at] > largest[at] { line[at] } else { largest[at] };
        }
    }
    for line in &mut *lines {
        for at in 0..BLOCK {
            line[at] = exponential(line[at] - largest[at]);
            sums[at] += line[at];
        }
    }
    let shares = sums.map(f32::recip);
    lines.iter_mut().for_each(|line| (0..BLOCK).for_each(|at| line[at] *= shares[at]));
}

/// From the gradient of the weights to that of the products that they came from.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn pass_through_softmax(weights: &[Line], slopes: &mut [Line], scale: f32) {
    let mut means = [0.0; BLOCK];
    for (weights, slopes) in weights.iter().zip(&*slopes) {
        (0..BLOCK).for_each(|at| means[at] += weights[at] * slopes[at]);
    }
    for (weights, slopes) in weights.iter().zip(slopes) {
        (0..BLOCK).for_each(|at| slopes[at] = scale * weights[at] * (slopes[at] - means[at]));
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn drop_some(block: &Block, lines: &mut [Line]) {
    let Some((mask, row_keys, [first, step])) = block.mask else { return };
    for (line, &column_key) in lines.iter_mut().zip(mask.columns[first..].iter().step_by(step)) {
        (0..BLOCK).for_each(|at| line[at] *= mask.factor(row_keys[at], column_key));
    }
}

fn rows_of(tensor: &Tensor) -> Matrices {
    Matrices::of(&tensor.unsqueeze(0))
}

/// Contiguous, whatever the tensor's strides.
fn zeros_like(tensor: &Tensor) -> Tensor {
    Tensor::zeros(tensor.size(), tch::kind::FLOAT_CPU)
}
