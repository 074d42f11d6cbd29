//! Attention of one new token for each sequence over the keys that a cache holds, on a CPU.
//!
//! libtorch would pad every sequence to the longest, and call a matrix product for each of their heads.

use std::ops::Range;

use multiversion::multiversion;
use tch::Tensor;

use super::host::{for_each_chunk, host_slice, host_values};
use super::lanes::{dot, exponential};

/// `queries` is `[sequences, heads * head_width]`, and so is the result. `keys` and `values` are `[at least as many,
/// positions, key heads * head_width]`, of which each sequence sees its range. All are contiguous and in fp32.
pub fn attend_to_cached(
    queries: &Tensor,
    [keys, values]: [&Tensor; 2],
    seen: &[Range<usize>],
    head_width: usize,
) -> Tensor {
    let (width, capacity, key_width) = (queries.size()[1] as usize, keys.size()[1] as usize, keys.size()[2] as usize);
    let mut outputs = queries.zeros_like();
    let (queries, cached) = (host_slice(queries), [keys, values].map(host_slice));
    for_each_chunk(host_values(&mut outputs), width, |offset, output| {
        let (first, Range { start, end }) = (offset / width * capacity, &seen[offset / width]);
        let own = cached.map(|all| &all[(first + start) * key_width..(first + end) * key_width]);
        attend(&queries[offset..][..width], own, [key_width, head_width], output);
    });
    outputs
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn attend(query: &[f32], cached: [&[f32]; 2], widths: [usize; 2], output: &mut [f32]) {
    let ([keys, values], [key_width, head_width]) = (cached, widths);
    let (sharing, scale) = (query.len() / key_width, (head_width as f32).powf(-0.5));
    let mut weights = vec![0.0; keys.len() / key_width];
    for (head, (query, output)) in query.chunks(head_width).zip(output.chunks_mut(head_width)).enumerate() {
        let own = head / sharing * head_width..(head / sharing + 1) * head_width;
        for (weight, key) in weights.iter_mut().zip(keys.chunks_exact(key_width)) {
            *weight = scale * dot(query, &key[own.clone()]);
        }
        let largest = weights.iter().copied().fold(f32::MIN, f32::max);
        weights.iter_mut().for_each(|weight| *weight = exponential(*weight - largest));
        let share = 1.0 / weights.iter().sum::<f32>();
        for (weight, value) in weights.iter().zip(values.chunks_exact(key_width)) {
            output.iter_mut().zip(&value[own.clone()]).for_each(|(sum, value)| *sum += share * weight * value);
        }
    }
}
