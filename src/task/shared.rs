//! An example's pixels or numbers, which the ranks of a host hold once between them.

use std::ops::{Deref, Range};
use std::sync::Arc;

use bytemuck::Pod;
use memmap2::Mmap;
use serde::{Deserialize, Serialize};

/// It is made from a vector, and read as a slice.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shared<T>(Home<T>);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Home<T> {
    Own(Vec<T>),
    /// These bytes of a file. A message has only their place.
    InFile(Range<usize>, #[serde(skip)] Option<Arc<Mmap>>),
}

/// What moving to a file needs, whatever the values' type.
pub(super) trait Movable {
    /// With the filling that keeps the next one aligned.
    fn room(&self) -> usize;
    /// The values cannot be read again until [`Self::find_in`] has the file.
    fn move_to(&mut self, file: &mut [u8], start: usize);
    fn find_in(&mut self, file: &Arc<Mmap>);
}

impl<T: Pod> Movable for Shared<T> {
    fn room(&self) -> usize {
        size_of_val(&**self).next_multiple_of(align_of::<f32>())
    }

    fn move_to(&mut self, file: &mut [u8], start: usize) {
        let place = start..start + size_of_val(&**self);
        file[place.clone()].copy_from_slice(bytemuck::cast_slice(self));
        self.0 = Home::InFile(place, None);
    }

    fn find_in(&mut self, file: &Arc<Mmap>) {
        if let Home::InFile(_, own) = &mut self.0 {
            *own = Some(Arc::clone(file));
        }
    }
}

impl<T> From<Vec<T>> for Shared<T> {
    fn from(values: Vec<T>) -> Self {
        Self(Home::Own(values))
    }
}

impl<T: Pod> Deref for Shared<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match &self.0 {
            Home::Own(values) => values,
            Home::InFile(place, file) => {
                bytemuck::cast_slice(&file.as_ref().expect("the file was found")[place.clone()])
            }
        }
    }
}

impl<T: Pod + PartialEq> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}
