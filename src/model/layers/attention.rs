//! The one attention that all architectures share.

use tch::{Device, Tensor};

use super::buckets::{Bucket, Sight};
use super::{Linear, Site, Table};
use crate::compute::{Dropout, multiply, tracked};
use crate::model::packing::Queries;
use crate::model::{Pass, Stage};

/// On a CPU, plain products beat the fused kernel until the weights of all pairs take too much memory.
const LONGEST_UNFUSED: i64 = 512;

pub enum Projections {
    /// Query, key and value. Keys and values may have fewer heads.
    Separate([Linear; 3]),
    /// As those, but a query comes from this row of a table for its position, and not from the token.
    ByPosition(Table, [Linear; 3]),
    /// All three from one layer.
    Fused(Linear),
}

pub struct Attention {
    pub projections: Projections,
    pub head_width: i64,
    pub dropout: Option<Dropout>,
    pub output: Linear,
}

impl Attention {
    /// Gives outputs for the rows that the site's `queries` names.
    pub fn forward(&self, x: &Tensor, pass: &Pass, site: &Site) -> Tensor {
        let (packing, queries) = (pass.packing(), site.queries);
        let query_pass = &pass.at(queries);
        let [mut query, mut key, mut value] = match &self.projections {
            Projections::Separate([query, key, value]) => {
                [query.forward(&packing.rows(x, queries), query_pass), key.forward(x, pass), value.forward(x, pass)]
            }
            Projections::ByPosition(table, [query, key, value]) => {
                let asking = packing.rows(&table.look_up(&packing.positions, pass.weights), queries);
                [query.forward(&asking, query_pass), key.forward(x, pass), value.forward(x, pass)]
            }
            Projections::Fused(all) => {
                let [query, key, value] = all.forward(x, pass).chunk(3, 2).try_into().expect("there are three chunks");
                [packing.rows(&query, queries), key, value]
            }
        };
        if let (Some(query_angles), Some(key_angles)) = (packing.angles(queries), packing.angles(Queries::All)) {
            (query, key) = (query_angles.rotate(&query), key_angles.rotate(&key));
        }

        if let Some(recall) = pass.recall.filter(|recall| recall.is_continuing()) {
            return self
                .output
                .forward(&recall.attend(site.number, [&query, &key, &value], self.head_width), query_pass);
        }
        if let Some(prefix) = site.prefix {
            let learnt = tracked(pass.weights, prefix).expand([x.size()[0], -1, -1], false).chunk(2, 2);
            (key, value) = (Tensor::cat(&[&learnt[0], &key], 1), Tensor::cat(&[&learnt[1], &value], 1));
        }
        pass.recall.inspect(|recall| recall.store(site.number, [&key, &value]));

        let plan = packing.plan(queries);
        let (query, [key, value]) =
            (plan.queries(&query, self.head_width), [key, value].map(|x| plan.keys(&x, self.head_width)));
        let dropout =
            self.dropout.as_ref().zip(query_pass.keys.as_ref()).map(|(dropout, keys)| (dropout, plan.queries(keys, 1)));
        let attend = |(index, bucket): (usize, &Bucket)| {
            let dropout = dropout.as_ref().map(|(dropout, keys)| (*dropout, &keys[index]));
            attend([&query[index], &key[index], &value[index]], bucket, dropout)
        };
        let mixed: Vec<Tensor> = plan.buckets.iter().enumerate().map(attend).collect();
        self.output.forward(&plan.pack(&mixed), query_pass)
    }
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
