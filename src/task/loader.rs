//! Decoding and changing images on other threads, ahead of the passes that read them.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use super::{Content, Example, Pick};
use crate::compute::InputFault;
use crate::data::{Augmentation, Object, augment, compose};
use crate::model::ImageFormat;

/// What may be ready before it is needed, unless a batch is larger.
const BYTES_AHEAD: usize = 64 << 20;

/// An image as one pass sees it.
pub struct View {
    pub pixels: Vec<u8>,
    pub objects: Vec<Object>,
}

/// An example's address, and the key that it was drawn with.
type Name = (*const Example, Option<u64>);
type Work = Box<dyn FnOnce() -> Result<View> + Send>;
type Slot = Arc<OnceLock<Result<Arc<View>>>>;

pub struct Loader {
    format: Arc<ImageFormat>,
    augmentations: Arc<[Augmentation]>,
    queues: RefCell<Queues>,
}

#[derive(Default)]
struct Queues {
    /// In the order in which they will be needed.
    expected: VecDeque<(Name, Work)>,
    ahead: HashMap<Name, Slot>,
    /// The last batch's, which a repeated pass needs again.
    last: HashMap<Name, Slot>,
}

impl Loader {
    pub fn new(format: &ImageFormat, augmentations: &[Augmentation]) -> Self {
        Self { format: format.clone().into(), augmentations: augmentations.into(), queues: RefCell::default() }
    }

    /// Says which picks come after those that are expected already.
    pub fn expect<'a>(&self, picks: impl Iterator<Item = Pick<'a>>) {
        let picks = picks.take_while(|pick| pick.example.picture().is_some());
        self.queues.borrow_mut().expected.extend(picks.map(|pick| (name_of(&pick), self.work_for(&pick))));
        self.look_ahead(0);
    }

    /// Lets go of what was expected and never asked for.
    pub fn forget(&self) {
        self.queues.take();
    }

    /// Waits for each pick's view.
    pub fn views<'a>(&self, picks: impl Iterator<Item = &'a Pick<'a>>) -> Vec<Arc<View>> {
        let picks = Vec::from_iter(picks);
        self.look_ahead(picks.len());
        let (mut queues, mut now) = (self.queues.borrow_mut(), HashMap::new());
        let slot_of = |pick: &&Pick| {
            let name = name_of(pick);
            let begun = queues.ahead.remove(&name).or_else(|| queues.last.remove(&name));
            Slot::clone(now.entry(name).or_insert_with(|| begun.unwrap_or_else(|| begin(self.work_for(pick)))))
        };
        let slots = Vec::from_iter(picks.iter().map(slot_of));
        queues.last = now;
        drop(queues);
        self.look_ahead(picks.len());
        let view = |slot: &Slot| match slot.wait() {
            Ok(view) => view.clone(),
            Err(error) => std::panic::panic_any(InputFault(format!("{error:#}"))),
        };
        slots.iter().map(view).collect()
    }

    fn look_ahead(&self, batch: usize) {
        let (Queues { expected, ahead, .. }, bytes) =
            (&mut *self.queues.borrow_mut(), self.format.shape.iter().product::<usize>());
        while ahead.len() < batch.max(BYTES_AHEAD / bytes)
            && let Some((name, work)) = expected.pop_front()
        {
            ahead.insert(name, begin(work));
        }
    }

    fn work_for(&self, &Pick { example, key, fellows, .. }: &Pick) -> Work {
        let (format, changes) = (self.format.clone(), key.map(|_| self.augmentations.clone()).unwrap_or_default());
        let (key, shape) = (key.unwrap_or_default(), format.shape);
        if let Content::Picture(picture) = example.content.clone() {
            return Box::new(move || {
                let (framed, mut pixels) =
                    (picture.framed(shape, format.framing).with_context(|| picture.complaint())?, Vec::new());
                augment(&framed, shape.map(|size| size as i64), &changes, key, &mut pixels);
                Ok(View { pixels, objects: Vec::new() })
            });
        }
        let (mut random, others) =
            (ChaCha8Rng::seed_from_u64(!key), if changes.contains(&Augmentation::Mosaic) { 3 } else { 0 });
        let shown = [example].into_iter().chain((0..others).filter_map(|_| fellows.choose(&mut random).copied()));
        let scenes =
            Vec::from_iter(shown.filter_map(|example| Some((example.scene()?.clone(), example.targets.clone()))));
        Box::new(move || {
            compose(&scenes, shape[1] as u32, &changes, key).map(|(pixels, objects)| View { pixels, objects })
        })
    }
}

fn name_of(pick: &Pick) -> Name {
    (pick.example, pick.key)
}

fn begin(work: Work) -> Slot {
    let slot = Slot::default();
    let filled = slot.clone();
    rayon::spawn(move || drop(filled.set(work().map(Arc::new))));
    slot
}
