//! Which keys each of the packed queries sees, in the form that each way of attending reads.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use tch::{Device, Tensor};

use super::buckets::Buckets;
use crate::compute::{Dropout, Scope, attend, has_own_kernels, upload};

/// One sequence's rows among the flattened queries and keys.
pub struct Span {
    pub first_query: usize,
    /// For each query, the places among `keys` that it sees. Neither end falls from one query to the next.
    pub sights: Vec<Range<u32>>,
    pub keys: Vec<u32>,
}

pub struct Plan {
    spans: Vec<Span>,
    /// The clients, and the packed queries of each.
    shape: [usize; 2],
    device: Device,
    buckets: OnceCell<Buckets>,
    /// With the rows to gather first, if sequences have keys in common.
    scopes: OnceCell<(Rc<[Scope]>, Option<Tensor>)>,
}

impl Plan {
    pub fn new(mut spans: Vec<Span>, shape: [usize; 2], device: Device) -> Self {
        spans.retain(|span| !span.sights.is_empty());
        Self { spans, shape, device, buckets: OnceCell::new(), scopes: OnceCell::new() }
    }

    /// Each tensor is `[clients, rows, heads * head_width]`. A dropout comes with the keys of the queries' rows.
    pub fn attend(&self, tensors: [&Tensor; 3], head_width: i64, dropout: Option<(&Dropout, &Tensor)>) -> Tensor {
        let [query, key, value] = tensors;
        if !has_own_kernels(query) {
            let buckets = self.buckets.get_or_init(|| Buckets::new(&self.spans, self.shape, self.device));
            return buckets.attend(tensors, head_width, dropout);
        }
        let (scopes, rows) = self.scopes.get_or_init(|| self.scopes());
        let gathered = |x: &Tensor| rows.iter().fold(x.flatten(0, 1), |x, rows| x.index_select(0, rows));
        attend([&query.flatten(0, 1), &gathered(key), &gathered(value)], scopes, head_width as usize, dropout)
            .view_as(query)
    }

    fn scopes(&self) -> (Rc<[Scope]>, Option<Tensor>) {
        let rows = Vec::from_iter(self.spans.iter().flat_map(|span| &span.keys).map(|&row| i64::from(row)));
        let is_run = |Span { keys, .. }: &Span| (keys[keys.len() - 1] - keys[0]) as usize + 1 == keys.len();
        let (are_apart, mut end) = (rows.is_sorted_by(|a, b| a < b) && self.spans.iter().all(is_run), 0);
        let scope = |Span { first_query, sights, keys }: &Span| {
            let first_key = if are_apart { keys[0] as usize } else { end };
            end += keys.len();
            Scope { first_query: *first_query, first_key, sights: sights.clone() }
        };
        (self.spans.iter().map(scope).collect(), (!are_apart).then(|| upload(&rows, &[-1], self.device)))
    }
}

#[cfg(test)]
mod tests {
    use tch::kind::FLOAT_CPU;

    use super::*;
    use crate::compute::{backward, row_key};

    /// Sequences of more than one block and of one token, with filling between them, and four heads on two of keys.
    #[test]
    fn the_cpus_kernel_and_the_buckets_give_the_same_outputs_and_gradients() {
        let sights: [fn(u32, u32) -> Range<u32>; 3] =
            [|_, keys| 0..keys, |own, _| 0..own + 1, |own, _| own.saturating_sub(6)..own + 1];
        let (dropout, row_keys) = (Dropout::new(0.3, 1), Vec::from_iter((0..260).map(|row| row_key(1, row))));
        let row_keys = upload(&row_keys, &[2, -1, 1], Device::Cpu);
        for (sight, [borrowed, drops]) in sights.into_iter().flat_map(|sight| [[0, 0], [5, 1]].map(|own| (sight, own)))
        {
            let span = |(rows, lent): (Range<u32>, u32)| Span {
                first_query: rows.start as usize,
                sights: (0..rows.len() as u32).map(|own| sight(lent + own, lent + rows.len() as u32)).collect(),
                keys: (0..lent).chain(rows).collect(),
            };
            let spans = [(0..110, 0), (110..130, borrowed), (130..131, 0), (131..179, 0)].map(span);
            let plan = Plan::new(spans.into(), [2, 130], Device::Cpu);
            let (buckets, dropout) =
                (Buckets::new(&plan.spans, plan.shape, Device::Cpu), (drops == 1).then_some((&dropout, &row_keys)));
            let inputs = [48, 24, 24].map(|width| Tensor::randn([2, 130, width], FLOAT_CPU));
            let is_present = Tensor::arange(260, FLOAT_CPU).lt(179).view([2, -1, 1]);
            let gradient = Tensor::randn([2, 130, 48], FLOAT_CPU) * &is_present;
            let [own, plain] = [true, false].map(|is_own| {
                let inputs = inputs.each_ref().map(|input| input.detach().set_requires_grad(true));
                let output = match is_own {
                    true => plan.attend(inputs.each_ref(), 12, dropout),
                    false => buckets.attend(inputs.each_ref(), 12, dropout),
                };
                backward(&output, &gradient);
                Tensor::cat(&[output * &is_present, inputs[0].grad(), inputs[1].grad(), inputs[2].grad()], 2)
            });
            assert!(own.allclose(&plain, 1e-4, 2e-5, false), "{}", (own - plain).abs().max());
        }
    }
}
