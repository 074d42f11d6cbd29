//! Rank 0's record of what the run's first model made of each training pair.
//!
//! A lead's last digits depend on the batch that it was computed in, so a resumed run must not compute it again.

use super::State;
use crate::compute::{host_slice, host_values};

/// A number for each training example, which is NaN until it is known.
const NOTE: &str = "first_leads";

/// By the example's number.
pub type Leads = Vec<(u32, f32)>;

impl State {
    pub(super) fn leads(&self) -> Leads {
        let noted = self.notes.get(NOTE).map(host_slice).unwrap_or_default();
        (0..).zip(noted.iter().copied()).filter(|(_, lead)| !lead.is_nan()).collect()
    }

    pub(super) fn note_leads(&mut self, leads: &Leads, examples: usize) {
        if leads.is_empty() {
            return;
        }
        let unknown = || tch::Tensor::from_slice(&vec![f32::NAN; examples]);
        let mut noted = self.notes.get(NOTE).map_or_else(unknown, tch::Tensor::copy);
        leads.iter().for_each(|&(example, lead)| host_values(&mut noted)[example as usize] = lead);
        self.notes.insert(NOTE.to_owned(), noted);
    }
}
