//! LEAF's model of Shakespeare's characters (Caldas et al., 2018), whose layers are `embedding`, `lstm` and `output`.

use anyhow::Result;

use super::Network;
use crate::model::Geometry;
use crate::model::builder::{Builder, Size};
use crate::model::layers::{Embedding, Lstm, Table};
use crate::model::origin::Origin;

/// LEAF's, in its order.
pub const ALPHABET: &str = "\n !\"&'(),-.0123456789:;>?ABCDEFGHIJKLMNOPQRSTUVWXYZ[]abcdefghijklmnopqrstuvwxyz}";
const EMBEDDING_WIDTH: i64 = 8;
const WIDTH: i64 = 256;

pub fn geometry() -> Geometry {
    Geometry { vocabulary: ALPHABET.len(), positions: 1 << 16, causal: true, ..Geometry::default() }
}

pub fn build(builder: &mut Builder, outputs: i64) -> Result<Network> {
    let weight = builder.drawn(
        "embedding.weight".into(),
        &[ALPHABET.len() as i64, EMBEDDING_WIDTH],
        Origin::Normal { deviation: 1.0 },
    );
    let layers = [EMBEDDING_WIDTH, WIDTH].into_iter().enumerate().map(|(layer, inputs)| {
        builder.reads(3 * WIDTH);
        let shapes: [(_, &[i64]); 4] = [
            ("weight_ih", &[4 * WIDTH, inputs]),
            ("weight_hh", &[4 * WIDTH, WIDTH]),
            ("bias_ih", &[4 * WIDTH]),
            ("bias_hh", &[4 * WIDTH]),
        ];
        shapes.map(|(name, shape)| {
            builder.drawn(format!("lstm.{name}_l{layer}"), shape, Origin::Uniform { inputs: WIDTH })
        })
    });
    let lstm = Lstm { layers: layers.collect(), width: WIDTH };
    Ok(Network {
        body: vec![Box::new(Embedding::of_tokens(Table { weight, low_rank: None })), Box::new(lstm)],
        head: vec![Box::new(builder.plain_linear("output", Size::new(WIDTH, outputs), true))],
    })
}
