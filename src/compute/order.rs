//! Order statistics and distances of long vectors. libtorch's own are several times slower on a CPU.

use std::ops::Range;

use multiversion::multiversion;
use tch::{Device, Kind, Tensor};

use super::host::{for_each_chunk, host_slice, host_values};

/// Columns that are sorted side by side. A hundred rows of them fit the first cache.
const TILE: usize = 64;
/// Columns whose distances are taken for all pairs before the next are read.
const BLOCK: usize = 1024;
const LANES: usize = 32;

/// The rows of a contiguous matrix on the CPU.
pub fn rows_of(matrix: &Tensor) -> Vec<&[f32]> {
    host_slice(matrix).chunks(matrix.size()[1] as usize).collect()
}

/// The places of a vector's `count` values of largest magnitude.
pub fn largest_places(vector: &Tensor, count: usize) -> Tensor {
    if vector.device() != Device::Cpu {
        return vector.abs().topk(count as i64, 0, true, false).1;
    }
    // The bits of magnitudes sort as the magnitudes do.
    let magnitudes = || host_slice(vector).iter().map(|value| value.abs().to_bits());
    let mut scratch: Vec<u32> = magnitudes().collect();
    let (_, &mut least, above) = scratch.select_nth_unstable(vector.numel() - count);
    let mut ties = 1 + above.iter().filter(|&&magnitude| magnitude == least).count();
    let mut is_kept =
        |magnitude| magnitude > least || magnitude == least && ties.checked_sub(1).map(|left| ties = left).is_some();
    Tensor::from_slice(&Vec::from_iter(
        magnitudes().zip(0_i64..).filter(|(magnitude, _)| is_kept(*magnitude)).map(|(_, place)| place),
    ))
}

/// For each column, the mean of the values that would stand at `places` if the column were sorted. No value may be NaN.
pub fn mean_of_sorted(rows: &[&[f32]], places: Range<usize>) -> Tensor {
    let (network, mut means) =
        (sorting_network(rows.len()), Tensor::empty([rows[0].len() as i64], (Kind::Float, Device::Cpu)));
    for_each_chunk(host_values(&mut means), 64 * TILE, |start, means| {
        sort_tiles(rows, start, &network, places.clone(), means)
    });
    means
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn sort_tiles(rows: &[&[f32]], start: usize, network: &[[usize; 2]], places: Range<usize>, means: &mut [f32]) {
    let (mut tile, share) = (vec![[0.0; TILE]; rows.len()], 1.0 / places.len() as f32);
    for (means, start) in means.chunks_mut(TILE).zip((start..).step_by(TILE)) {
        for (lanes, row) in tile.iter_mut().zip(rows) {
            lanes[..means.len()].copy_from_slice(&row[start..][..means.len()]);
        }
        for &pair in network {
            let [low, high] = tile.get_disjoint_mut(pair).expect("a comparator joins two rows");
            for (low, high) in low.iter_mut().zip(high) {
                // A comparison of our own would become masked stores, which are slow with AVX2 on AMD's processors.
                (*low, *high) = (low.min(*high), high.max(*low));
            }
        }
        means.fill(0.0);
        for lanes in &tile[places.clone()] {
            means.iter_mut().zip(lanes).for_each(|(mean, value)| *mean += share * value);
        }
    }
}

/// Batcher's merge exchange (Knuth, vol. 3, algorithm 5.2.2 M): comparisons that do not depend on the values.
fn sorting_network(count: usize) -> Vec<[usize; 2]> {
    let halvings = |from: usize| std::iter::successors(Some(from), |step| Some(step / 2)).take_while(|&step| step > 0);
    let (top, mut network) = (count.next_power_of_two() / 2, Vec::new());
    for bit in halvings(top) {
        let merges = halvings(top).take_while(|&span| span > bit).map(|span| (span - bit, bit));
        for (distance, wanted) in [(bit, 0)].into_iter().chain(merges) {
            network.extend((0..count - distance).filter(|low| low & bit == wanted).map(|low| [low, low + distance]));
        }
    }
    network
}

/// The squared distance within each pair. Differences are taken first, so close vectors lose no digits.
pub fn squared_distances(pairs: &[[&[f32]; 2]]) -> Vec<f64> {
    let (length, threads) = (pairs.first().map_or(0, |[row, _]| row.len()), tch::get_num_threads() as usize);
    let (mut parts, each) = (vec![0.0; threads * pairs.len()], length.div_ceil(threads).next_multiple_of(BLOCK));
    for_each_chunk(&mut parts, pairs.len().max(1), |offset, sums| {
        let first = offset / pairs.len() * each;
        add_distances(pairs, first..length.min(first + each), sums);
    });
    (0..pairs.len()).map(|pair| parts[pair..].iter().step_by(pairs.len()).sum()).collect()
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn add_distances(pairs: &[[&[f32]; 2]], columns: Range<usize>, sums: &mut [f64]) {
    for start in columns.clone().step_by(BLOCK) {
        for (pair, sum) in pairs.iter().zip(&mut *sums) {
            let [(left, left_rest), (right, right_rest)] =
                pair.map(|row| row[start..columns.end.min(start + BLOCK)].as_chunks::<LANES>());
            let mut lanes = [0.0_f32; LANES];
            for (left, right) in left.iter().zip(right) {
                lanes =
                    std::array::from_fn(|lane| lanes[lane] + (left[lane] - right[lane]) * (left[lane] - right[lane]));
            }
            let quarters: [f32; 4] =
                std::array::from_fn(|lane| (0..LANES / 4).map(|part| lanes[4 * part + lane]).sum());
            let rest = left_rest.iter().zip(right_rest).map(|(left, right)| (left - right) * (left - right));
            *sum += f64::from(quarters.into_iter().chain(rest).sum::<f32>());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_for_the_last_place_go_to_the_first() {
        let places = largest_places(&Tensor::from_slice(&[2_f32, 0.0, -2.0, 2.0, -7.0]), 3);
        assert_eq!(crate::compute::download::<i64>(&places), [0, 2, 4]);
    }

    #[test]
    fn both_equal_libtorchs_for_any_shape() {
        tch::manual_seed(0);
        for (count, length) in (1..=33).map(|count| (count, 70)).chain([(100, 4200), (129, 1)]) {
            let matrix = Tensor::randn([count, length], tch::kind::FLOAT_CPU);
            let (rows, sorted) = (rows_of(&matrix), matrix.sort(0, false).0);
            assert!(
                (0..rows.len()).all(|place| mean_of_sorted(&rows, place..place + 1).equal(&sorted.get(place as i64)))
            );
            let pairs: Vec<_> = rows.iter().map(|row| [rows[0], row]).collect();
            let expected = (&matrix - matrix.get(0)).square().sum_dim_intlist(1, false, Kind::Double);
            assert!(Tensor::from_slice(&squared_distances(&pairs)).allclose(&expected, 1e-6, 0.0, false));
        }
    }
}
