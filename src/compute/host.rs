//! Moving values between Rust's memory and tensors, and setting up the process for numerical work.

use std::fs::File;
use std::io;
use std::path::Path;

use memmap2::Mmap;
use tch::kind::Element;
use tch::{Device, Kind, Tensor};

use super::libtorch;

/// Sets the thread count and what else is global to the process.
pub fn prepare_process(threads: usize) {
    tch::set_num_threads(threads as i32);
    libtorch::forbid_tf32();
    libtorch::keep_freed_memory();
}

/// Copies `values` to the device without waiting for the work that is queued there.
pub fn upload<T: Element>(values: &[T], shape: &[i64], device: Device) -> Tensor {
    let host = Tensor::from_slice(values).view(shape);
    if device == Device::Cpu { host } else { libtorch::pinned(host).to_device_(device, T::KIND, true, false) }
}

/// All of a tensor's values, in row-major order. This waits for the device.
pub fn download<T: Element + Copy>(tensor: &Tensor) -> Vec<T> {
    let mut values = vec![T::ZERO; tensor.numel()];
    tensor.to_kind(T::KIND).copy_data(&mut values, tensor.numel());
    values
}

/// One pass: a value that is not finite makes the sum so too. This waits for the device.
pub fn all_finite(tensor: &Tensor) -> bool {
    tensor.sum(None).double_value(&[]).is_finite()
}

/// The memory of a contiguous fp32 tensor on the CPU. No other view of it may be used meanwhile.
pub fn host_values(tensor: &mut Tensor) -> &mut [f32] {
    assert!(tensor.device() == Device::Cpu && tensor.kind() == Kind::Float && tensor.is_contiguous());
    match tensor.numel() {
        0 => &mut [],
        // SAFETY: just checked, and the borrow keeps the storage alive.
        length => unsafe { std::slice::from_raw_parts_mut(tensor.data_ptr().cast(), length) },
    }
}

pub fn map_file(path: &Path) -> io::Result<Mmap> {
    // SAFETY: model files are replaced by renaming, not rewritten in place.
    unsafe { Mmap::map(&File::open(path)?) }
}
