//! The one attention that all architectures share.

use tch::Tensor;

use super::{Linear, Site, Table};
use crate::compute::{Dropout, tracked};
use crate::model::packing::Queries;
use crate::model::{Pass, Stage};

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

        let dropout = self.dropout.as_ref().zip(query_pass.keys.as_ref());
        self.output.forward(&packing.plan(queries).attend([&query, &key, &value], self.head_width, dropout), query_pass)
    }
}
