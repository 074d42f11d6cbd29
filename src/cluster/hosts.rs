//! Files in memory that the ranks of a host hold once between them.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Context, Result};

use super::World;
use crate::compute::memory_file;

const PIECE: usize = 16 << 20;

impl World {
    /// Of each host's ranks that `take_part`, the first calls `make`, and all get its file. A rank gets none if it cannot
    /// see into that process, as from a container of its own.
    pub fn once_a_host(&self, takes_part: bool, make: impl FnOnce() -> Result<Option<File>>) -> Result<Option<File>> {
        let (taking_part, host) = (self.tell_all(takes_part)?, &self.hosts[self.rank()]);
        let first = (0..self.size()).find(|&rank| takes_part && taking_part[rank] && self.hosts[rank] == *host);
        let made = (first == Some(self.rank())).then(make).transpose()?.flatten();
        let identity = |file: &File| file.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
        let own =
            made.as_ref().map(|file| (format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()), identity(file)));
        let offers = self.tell_all(own)?;
        let offer = first.and_then(|first| offers[first].as_ref());
        let opened =
            offer.and_then(|(path, expected)| File::open(path).ok().filter(|file| identity(file) == *expected));
        // The maker must keep its file open until all have theirs.
        self.tell_all(())?;
        Ok(made.or(opened))
    }

    /// Gives every rank the bytes of rank 0's file, if that has one.
    pub fn spread_file(&self, mut file: Option<File>) -> Result<Option<File>> {
        let length = self.share(|| Ok(file.as_ref().map(File::metadata).transpose()?.map(|own| own.len() as usize)))?;
        let Some(length) = length else { return Ok(None) };
        let mut to_fill = None;
        let mut make = || match file.take() {
            Some(file) => Ok(file),
            None => memory_file(length).context("cannot make room for the data").map(|(file, bytes)| {
                to_fill = Some(bytes);
                file
            }),
        };
        let file = self.once_a_host(true, || make().map(Some))?.map_or_else(make, Ok)?;
        if self.tell_all(to_fill.is_some())?.contains(&true) {
            let mut piece = vec![0_u8; PIECE.min(length)];
            for start in (0..length).step_by(PIECE) {
                let piece = &mut piece[..PIECE.min(length - start)];
                if self.is_root() {
                    file.read_exact_at(piece, start as u64)?;
                }
                self.broadcast(piece);
                to_fill.iter_mut().for_each(|bytes| bytes[start..][..piece.len()].copy_from_slice(piece));
            }
            // No rank may read a file that another is still filling.
            self.tell_all(())?;
        }
        Ok(Some(file))
    }
}
