use tch::Tensor;

use crate::compute::{Param, tracked, upload};
use crate::model::{Pass, Stage};

/// Layers of LSTM over each packed sequence. It gives the rows that the loss reads.
pub struct Lstm {
    /// For each layer, in PyTorch's order: the weights of the input and of the state, and then their biases.
    pub layers: Vec<[Param; 4]>,
    pub width: i64,
}

impl Stage for Lstm {
    fn forward(&self, x: &Tensor, pass: &Pass) -> Tensor {
        let (packing, (clients, rows, _)) = (pass.packing(), x.size3().expect("token features have three dimensions"));
        let weights = Vec::from_iter(self.layers.iter().flatten().map(|&param| tracked(pass.weights, param)));
        let is_shared = weights.iter().all(|weight| weight.size()[0] == 1);
        let client_of = |sequence: &Vec<u32>| if is_shared { 0 } else { i64::from(sequence[0]) / rows };
        // libtorch's kernels take one set of weights, and sequences of one length. What follows a sequence is never read.
        let (mut outputs, mut places, mut taken) = (Vec::new(), vec![None; (clients * rows) as usize], 0);
        for sequences in packing.keys.chunk_by(|a, b| client_of(a) == client_of(b)) {
            let (count, longest) = (sequences.len(), sequences.iter().map(Vec::len).max().unwrap_or(0));
            let sources =
                (0..longest).flat_map(|at| sequences.iter().map(move |own| i64::from(own[at.min(own.len() - 1)])));
            let sources = Vec::from_iter(sources);
            sources
                .iter()
                .zip(taken..)
                .for_each(|(&row, place)| places[row as usize] = places[row as usize].or(Some(place)));
            taken += sources.len() as i64;
            let input =
                x.flatten(0, 1).index_select(0, &upload(&sources, &[-1], x.device())).unflatten(0, [-1, count as i64]);
            let own =
                Vec::from_iter(weights.iter().map(|weight| weight.get(client_of(&sequences[0]) % weight.size()[0])));
            let start = [(); 2]
                .map(|()| Tensor::zeros([self.layers.len() as i64, count as i64, self.width], (x.kind(), x.device())));
            let trains = input.requires_grad() || own.iter().any(Tensor::requires_grad);
            outputs.push(
                input.lstm(&start, &own, true, self.layers.len() as i64, 0.0, trains, false, false).0.flatten(0, 1),
            );
        }
        // Filling takes a row of its own client, so that a diverged client cannot spoil another.
        let places = Vec::from_iter(
            places.chunks(rows as usize).flat_map(|own| own.iter().map(|place| place.or(own[0]).unwrap_or(0))),
        );
        packing.read_rows(
            &Tensor::cat(&outputs, 0).index_select(0, &upload(&places, &[-1], x.device())).view([clients, rows, -1]),
        )
    }
}
