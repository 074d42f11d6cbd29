//! Saving the last complete round when a job is interrupted or fails, without waiting for the round under way.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;

use super::folder::RunFolder;
use crate::cluster::{self, Interruption};

/// The run folder, shared with the threads that end a job.
#[derive(Clone, Default)]
pub struct GuardedFolder(Arc<Mutex<State>>);

#[derive(Default)]
enum State {
    #[default]
    Unopened,
    Open(Box<RunFolder>),
    /// The job is ending, and no further round may be recorded.
    Closed,
}

impl GuardedFolder {
    pub fn guard(&self, time_limit: Option<Duration>) {
        let (interrupted, failed) = (self.clone(), self.clone());
        cluster::on_interruption(time_limit, move |interruption| interrupted.interrupt(interruption));
        // The failure has been told, and a second message would only hide it.
        cluster::on_failure(move || drop(failed.lock().close()));
    }

    pub fn set(&self, folder: RunFolder) {
        let mut state = self.lock();
        if matches!(*state, State::Unopened) {
            *state = State::Open(Box::new(folder));
        }
    }

    /// If the job is ending, this waits for that instead.
    pub fn with<T>(&self, act: impl FnOnce(&mut RunFolder) -> T) -> T {
        if let State::Open(folder) = &mut *self.lock() {
            return act(folder);
        }
        loop {
            std::thread::park();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn interrupt(&self, interruption: Interruption) {
        let saved = match &mut *self.lock() {
            State::Open(folder) if folder.is_finished() => return,
            State::Closed => return,
            state => state.close(),
        };
        match saved {
            Ok(Some(round)) => log::info!(
                "stopped by {interruption}; round {round} is saved, and the same command carries on from there"
            ),
            Ok(None) if interruption.requeues() => cluster::fail(&format!(
                "{interruption} came before this job had completed a round, so another like it would not either; give it more time"
            )),
            Ok(None) => {}
            Err(error) => cluster::fail(&format!("{error:#}")),
        }
        cluster::stop(interruption.status())
    }
}

impl State {
    /// Saves, and lets go of the folder. It gives the last round, if this job completed any.
    fn close(&mut self) -> Result<Option<usize>> {
        match std::mem::replace(self, Self::Closed) {
            Self::Open(mut folder) if folder.has_advanced() => folder.save().map(|()| Some(folder.round())),
            _ => Ok(None),
        }
    }
}
