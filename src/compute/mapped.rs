//! Tensors that lie in files, so that the processes of a host share their memory.

use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;
use std::path::Path;

use memmap2::{Mmap, MmapMut, MmapOptions};
use tch::Tensor;

pub fn map_file(path: &Path) -> io::Result<Mmap> {
    map_whole(&File::open(path)?)
}

pub fn map_whole(file: &File) -> io::Result<Mmap> {
    // SAFETY: model files are replaced by renaming, and a file in memory is filled before it is read.
    unsafe { Mmap::map(file) }
}

/// The file's bytes, which must not be written to.
pub fn map_tensor(file: &File) -> io::Result<Tensor> {
    map_whole(file).map(super::libtorch::mapped_bytes)
}

/// A new file in memory, with its bytes to fill. It has no name, and so goes with the last process that holds it.
pub fn memory_file(length: usize) -> io::Result<(File, MmapMut)> {
    // SAFETY: the descriptor is new, and no other process knows the file yet.
    unsafe {
        let file = match libc::memfd_create(c"fedmpi".as_ptr(), libc::MFD_CLOEXEC) {
            -1 => return Err(io::Error::last_os_error()),
            descriptor => File::from_raw_fd(descriptor),
        };
        file.set_len(length as u64)?;
        let map = MmapOptions::new().len(length).map_mut(&file)?;
        Ok((file, map))
    }
}
