//! Which examples a client trains on at each step of a round.

use rand::RngExt;
use rand::seq::SliceRandom;

use super::client::ClientSettings;
use crate::compute::{Purpose, Seed};
use crate::task::{Example, Pick};

/// The client's examples are shuffled for each pass over them. With `epochs`, a pass ends with a short step for what is
/// left. With `steps`, every step is full, and what is left waits for a later shuffle.
pub fn steps<'a>(
    settings: &ClientSettings,
    fellows: &'a [&'a Example],
    seed: Seed,
    place: [usize; 2],
    owner: usize,
) -> Vec<Vec<Pick<'a>>> {
    let (mut order, mut dropout) = (seed.stream(Purpose::BatchOrder, place), keys(seed, place));
    let mut examples = fellows.to_vec();
    let size = settings.step_size(examples.len());
    let (per_pass, count) = (settings.steps_a_pass(examples.len()), settings.steps_a_round(examples.len()));
    let mut steps = Vec::new();
    while steps.len() < count {
        examples.shuffle(&mut order);
        for step in examples.chunks(size).take(per_pass.min(count - steps.len())) {
            steps.push(
                step.iter().map(|example| Pick { fellows, ..Pick::new(example, dropout.next(), owner) }).collect(),
            );
        }
    }
    steps
}

/// The picks of a group's steps, in the order of the passes that read them.
pub fn in_order<'a>(members: &[Vec<Vec<Pick<'a>>>], batch_size: usize) -> impl Iterator<Item = Pick<'a>> {
    (0..members[0].len()).flat_map(move |step| {
        let picks = Vec::from_iter(members.iter().map_while(|steps| steps.get(step)));
        Vec::from_iter(passes(&picks, batch_size).flatten().flatten())
    })
}

/// For each pass of a step, each member's batch.
pub fn passes<'a>(picks: &[&Vec<Pick<'a>>], batch_size: usize) -> impl Iterator<Item = Vec<Vec<Pick<'a>>>> {
    let count = picks.iter().map(|picks| picks.len().div_ceil(batch_size)).max().unwrap_or(0);
    (0..count).map(move |batch| {
        picks.iter().map(|picks| picks.chunks(batch_size).nth(batch).unwrap_or_default().to_vec()).collect()
    })
}

/// One for each example that is drawn, in order.
pub fn keys(seed: Seed, place: [usize; 2]) -> Keys {
    seed.stream(Purpose::Dropout, place).random_iter()
}

pub type Keys = rand::distr::Iter<rand::distr::StandardUniform, rand_chacha::ChaCha8Rng, u64>;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::task::Content;

    fn drawn(settings: serde_json::Value, examples: u32) -> Vec<Vec<u32>> {
        let examples: Vec<Example> = (0..examples).map(|id| Example::new(Content::Text(vec![]), vec![id])).collect();
        let settings: ClientSettings = serde_json::from_value(settings).unwrap();
        let own = Vec::from_iter(&examples);
        let steps = steps(&settings, &own, Seed(0), [1, 2], 0);
        assert_eq!(steps.iter().map(Vec::len).sum::<usize>(), settings.examples_a_round(examples.len()));
        steps.iter().map(|step| step.iter().map(|pick| pick.example.targets[0]).collect()).collect()
    }

    #[test]
    fn each_epoch_has_every_example_once_in_a_new_order() {
        let steps = drawn(json!({"batch_size": 2, "accumulation": 2, "epochs": 2}), 10);
        assert_eq!(steps.iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 2, 4, 4, 2]);
        let [mut first, mut second] = [steps[..3].concat(), steps[3..].concat()];
        assert_ne!(first, second);
        first.sort_unstable();
        second.sort_unstable();
        assert_eq!([first, second], [Vec::from_iter(0..10), Vec::from_iter(0..10)]);
    }

    #[test]
    fn counted_steps_are_full_unless_the_client_is_smaller_than_one() {
        assert_eq!(drawn(json!({"batch_size": 4, "steps": 5}), 10).iter().map(Vec::len).collect::<Vec<_>>(), [4; 5]);
        assert_eq!(drawn(json!({"batch_size": 4, "steps": 2}), 3).iter().map(Vec::len).collect::<Vec<_>>(), [3; 2]);
    }
}
