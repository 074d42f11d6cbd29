//! Which of a worker's devices each block of its model is on.

use tch::Device;

use super::{Model, Pass, Placed};

/// The first device also has all that is not a block, and the trainable values.
pub struct Spread {
    pub devices: Vec<Device>,
    /// For each block, its place among the devices.
    places: Vec<usize>,
}

impl Spread {
    /// Gives each device about as many bytes of weights.
    pub fn new(model: &Model, devices: &[Device]) -> Self {
        let mut bytes = vec![0; model.blocks.len()];
        let mut on_first = model.layout.trainable_values() as usize * size_of::<f32>();
        for (param, _) in model.layout.iter().filter(|(_, spec)| !spec.trainable) {
            *model.block_of(param).map_or(&mut on_first, |block| &mut bytes[block]) += model.frozen_bytes_of(param);
        }
        let places = divide(on_first, &bytes, devices.len());
        Self { devices: devices[..=places.last().copied().unwrap_or(0)].to_vec(), places }
    }

    pub(super) fn device_of(&self, block: Option<usize>) -> Device {
        self.devices[self.place_of(block)]
    }

    /// Each stage of the body, with the one of the devices' `passes` that is its own.
    pub fn stages<'a>(&'a self, model: &'a Model, passes: &'a [Pass<'a>]) -> Vec<Placed<'a>> {
        let block = |stage: usize| model.blocks.contains(&stage).then(|| stage - model.blocks.start);
        model
            .body
            .iter()
            .enumerate()
            .map(move |(number, stage)| (&**stage, &passes[self.place_of(block(number))]))
            .collect()
    }

    fn place_of(&self, block: Option<usize>) -> usize {
        block.map_or(0, |block| self.places[block])
    }
}

/// Cuts a row of sizes into runs of like sum, of which the first has `head_start` already. It gives each size's run.
fn divide(head_start: usize, sizes: &[usize], runs: usize) -> Vec<usize> {
    // What the first run has beyond its share does not make the others longer.
    let sum: usize = sizes.iter().sum();
    let mut before = head_start.min(sum / (runs - 1).max(1));
    let total = before + sum + 1;
    let run_of = |size: &usize| {
        before += size;
        (before - size / 2) * runs / total
    };
    sizes.iter().map(run_of).collect()
}

#[cfg(test)]
mod tests {
    use super::divide;

    #[test]
    fn blocks_stay_in_order_and_the_first_device_gets_fewer() {
        assert_eq!(divide(0, &[10; 6], 3), [0, 0, 1, 1, 2, 2]);
        assert_eq!(divide(20, &[10; 6], 2), [0, 0, 1, 1, 1, 1]);
        assert_eq!(divide(900, &[10; 6], 3), [1, 1, 1, 2, 2, 2]);
        assert_eq!(divide(5, &[40, 10, 10, 10, 10], 2), [0, 1, 1, 1, 1]);
        assert_eq!(divide(5, &[10; 3], 1), [0; 3]);
        assert_eq!(divide(5, &[0; 2], 2), [0; 2]);
    }
}
