//! The mean and the deviation of each channel of the training data.

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::Example;
use crate::model::ImageFormat;

/// Of more images than this, some at even steps stand for all.
const MOST_BYTES: usize = 8 << 30;
const EXAMPLES_AT_A_TIME: usize = 256;

pub fn with_moments(format: ImageFormat, examples: &[Example]) -> Result<ImageFormat> {
    let ([channels, height, width], mut count) = (format.shape, 0.0);
    let (mut sums, area) = (vec![(0.0, 0.0); channels], height * width);
    let taken = Vec::from_iter(examples.iter().step_by((examples.len() * channels * area).div_ceil(MOST_BYTES)));
    for examples in taken.chunks(EXAMPLES_AT_A_TIME) {
        let decode = |example: &&Example| {
            example
                .picture()
                .map(|own| own.framed(format.shape, format.framing).with_context(|| own.complaint()))
                .transpose()
        };
        for (example, decoded) in examples.iter().zip(Vec::from_par_iter(examples.par_iter().map(decode))) {
            for (plane, (sum, squares)) in decoded?.as_deref().unwrap_or(example.pixels()).chunks(area).zip(&mut sums) {
                let own = plane
                    .iter()
                    .fold((0, 0), |(sum, squares), &byte| (sum + u64::from(byte), squares + u64::from(byte).pow(2)));
                (*sum, *squares) = (*sum + own.0 as f64, *squares + own.1 as f64);
            }
            for (plane, (sum, squares)) in example.numbers().chunks(area).zip(&mut sums) {
                plane
                    .iter()
                    .map(|&number| f64::from(number))
                    .for_each(|number| (*sum, *squares) = (*sum + number, *squares + number * number));
            }
            count += area as f64;
        }
    }
    let moments = |(sum, squares): (f64, f64)| {
        let (mean, variance) = (sum / count, squares / count - (sum / count).powi(2));
        (mean as f32, if variance > 1e-12 * mean * mean { variance.sqrt() as f32 } else { 1.0 })
    };
    let (mean, deviation) = sums.into_iter().map(moments).unzip();
    Ok(ImageFormat { mean, deviation, ..format })
}
