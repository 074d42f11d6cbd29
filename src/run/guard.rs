//! Saving the last complete round when a job is interrupted or fails, without waiting for the round under way.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;

use super::folder::RunFolder;
use crate::cluster::{self, Interruption, World};

/// The run folder that this rank holds, if any, shared with the threads that end a job.
#[derive(Clone, Default)]
pub struct Guard(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    folder: Option<RunFolder>,
    /// The job is ending, and no further round may be recorded.
    is_closed: bool,
    /// Whether the job completed a round in a folder that it has let go of.
    has_advanced: bool,
}

impl Guard {
    /// Every rank calls this once. A job of one run is past stopping once that run is finished.
    pub fn start(world: &World, time_limit: Option<Duration>, is_one_run: bool) -> Self {
        let guard = Self::default();
        let (interrupted, failed) = (guard.clone(), guard.clone());
        if world.is_root() {
            cluster::on_interruption(time_limit, move |interruption| interrupted.interrupt(interruption, is_one_run));
        }
        // The failure has been told, and a second message would only hide it.
        cluster::on_failure(move || drop(failed.lock().close()));
        guard
    }

    pub(super) fn set(&self, folder: RunFolder) {
        let mut state = self.lock();
        state.has_advanced |= state.folder.as_ref().is_some_and(RunFolder::has_advanced);
        state.folder = Some(folder).filter(|_| !state.is_closed);
    }

    /// If the job is ending, this waits for that instead.
    pub(super) fn with<T>(&self, act: impl FnOnce(&mut RunFolder) -> T) -> T {
        if let Some(folder) = &mut self.lock().folder {
            return act(folder);
        }
        loop {
            std::thread::park();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn interrupt(&self, interruption: Interruption, is_one_run: bool) {
        let (saved, has_advanced) = match &mut *self.lock() {
            state if state.is_closed || is_one_run && state.folder.as_ref().is_some_and(RunFolder::is_finished) => {
                return;
            }
            state => (state.close(), state.has_advanced),
        };
        match saved {
            Ok(None) if interruption.requeues() && !has_advanced => cluster::fail(&format!(
                "{interruption} came before this job had completed a round, so another like it would not either; give it more time"
            )),
            Ok(_) if !is_one_run => log::info!("stopped by {interruption}; the same command carries on"),
            Ok(Some(round)) => log::info!(
                "stopped by {interruption}; round {round} is saved, and the same command carries on from there"
            ),
            Ok(None) => {}
            Err(error) => cluster::fail(&format!("{error:#}")),
        }
        cluster::stop(interruption.status())
    }
}

impl State {
    /// Saves, and lets go of the folder. It gives the last round, if this job completed any.
    fn close(&mut self) -> Result<Option<usize>> {
        self.is_closed = true;
        let folder = self.folder.take().filter(RunFolder::has_advanced);
        folder.map(|mut folder| folder.save().map(|()| folder.round())).transpose()
    }
}
