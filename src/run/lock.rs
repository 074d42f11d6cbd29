//! One live job to a run folder, on file systems where `flock` is local to a host or missing.
//!
//! A job holds a lease: a file `lock.N` that it creates exclusively and rewrites every two seconds. Another job takes
//! `lock.N+1` once the lease is released or has stood still for a while, so no two hosts' clocks are ever compared. On
//! the holder's own host, `flock` gives the answer at once.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::cluster::host_name;

pub const PREFIX: &str = "lock.";
const RENEWAL: Duration = Duration::from_secs(2);
const RENEWALS_MISSED_BY_THE_DEAD: u32 = 10;
const RELEASED: &str = "released";

pub struct Lock {
    folder: PathBuf,
    number: u64,
    renewer: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Lock {
    pub fn take(folder: &Path) -> Result<Self> {
        Self::take_as(folder, &kernel(), RENEWAL)
    }

    fn take_as(folder: &Path, kernel: &str, renewal: Duration) -> Result<Self> {
        const RACED: &str = "another job has just started in it";
        let latest = numbers(folder)?.into_iter().max();
        if let Some(latest) = latest {
            await_release(&lease(folder, latest), kernel, renewal)?;
        }
        let number = latest.map_or(0, |latest| latest + 1);
        let file = match File::create_new(lease(folder, number)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => bail!(RACED),
            file => file?,
        };
        for other in numbers(folder)?.into_iter().filter(|&other| other != number) {
            ensure!(other < number, RACED);
            drop(fs::remove_file(lease(folder, other)));
        }
        // Without `flock`, the lease names no kernel, and so is only ever watched.
        let kernel = if file.try_lock().is_ok() { kernel } else { "" };
        let holder = format!("process {} on {}\n{kernel}", std::process::id(), host_name());
        // The state keeps its width, so that writing it never needs room on the disk.
        let write = move |state: &dyn std::fmt::Display| {
            file.write_all_at(format!("{state:12}\n{holder}\n").as_bytes(), 0).and_then(|()| file.sync_data())
        };
        write(&0)?;
        let (release, is_released) = mpsc::channel();
        let renew = move || {
            (1_u64..)
                .take_while(|_| is_released.recv_timeout(renewal) == Err(RecvTimeoutError::Timeout))
                .for_each(|count| drop(write(&count)));
            drop(write(&RELEASED));
        };
        Ok(Self { folder: folder.to_owned(), number, renewer: Some((release, thread::spawn(renew))) })
    }

    /// Call this before each write. A job that was frozen for long may have been taken for dead.
    pub fn confirm(&self) -> Result<()> {
        let is_held = lease(&self.folder, self.number).exists() && !lease(&self.folder, self.number + 1).exists();
        ensure!(is_held, "the run folder was removed, or another job took it over while this one stood still");
        Ok(())
    }

    pub fn is_released(&self) -> bool {
        self.renewer.is_none()
    }

    pub fn release(&mut self) {
        if let Some((release, renewer)) = self.renewer.take() {
            drop(release);
            drop(renewer.join());
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.release();
    }
}

/// Returns once the lease's holder is known to be gone.
fn await_release(lease: &Path, own_kernel: &str, renewal: Duration) -> Result<()> {
    // Opening the file again is what makes NFS show another host's writes.
    let read = || fs::read_to_string(lease).context("another job has just started in it");
    let (first, began) = (read()?, Instant::now());
    let [_, holder, kernel] = [0, 1, 2].map(|line| first.lines().nth(line).unwrap_or_default());
    let in_use =
        || anyhow::anyhow!("another job ({holder}) is running in it; end that one, or choose another --output");
    if first.starts_with(RELEASED) {
        return Ok(());
    }
    if !kernel.is_empty() && kernel == own_kernel {
        // A process that was just killed may take a moment to let go.
        while matches!(File::options().write(true).open(lease)?.try_lock(), Err(TryLockError::WouldBlock)) {
            ensure!(began.elapsed() < renewal, in_use());
            thread::sleep(renewal / 20);
        }
        return Ok(());
    }
    let patience = renewal * RENEWALS_MISSED_BY_THE_DEAD;
    log::info!(
        "the run folder is locked ({holder}); watching for {} s whether that job still lives",
        patience.as_secs()
    );
    while began.elapsed() < patience {
        thread::sleep(renewal / 4);
        match read()? {
            now if now.starts_with(RELEASED) => break,
            now => ensure!(now == first, in_use()),
        }
    }
    Ok(())
}

fn lease(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("{PREFIX}{number}"))
}

fn numbers(folder: &Path) -> Result<Vec<u64>> {
    let names = folder.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    Ok(names.iter().filter_map(|name| name.to_str()?.strip_prefix(PREFIX)?.parse().ok()).collect())
}

/// Two processes with the same one see each other's `flock`.
fn kernel() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUICK: Duration = Duration::from_millis(200);

    #[test]
    fn a_live_holder_keeps_out_its_own_host_and_others_until_it_lets_go() {
        let folder = tempfile::tempdir().unwrap();
        let held = Lock::take_as(folder.path(), "here", QUICK).unwrap();
        for kernel in ["here", "elsewhere"] {
            assert!(
                Lock::take_as(folder.path(), kernel, RENEWAL)
                    .err()
                    .unwrap()
                    .to_string()
                    .starts_with("another job (process")
            );
        }
        held.confirm().unwrap();
        drop(held);
        Lock::take_as(folder.path(), "elsewhere", Duration::MAX / 100).unwrap();
    }

    #[test]
    fn a_holder_that_stands_still_loses_the_folder_and_finds_out() {
        let folder = tempfile::tempdir().unwrap();
        let frozen = Lock::take_as(folder.path(), "here", Duration::from_secs(3600)).unwrap();
        let successor = Lock::take_as(folder.path(), "elsewhere", QUICK / 10).unwrap();
        assert!(frozen.confirm().is_err() && successor.confirm().is_ok());
    }
}
