//! Moving values between Rust's memory and tensors, and setting up the process for numerical work.

use std::sync::Mutex;

use tch::kind::Element;
use tch::{Device, Kind, Tensor};

use super::libtorch;

/// Tokenising is mostly small allocations, which take twice as long with glibc's.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Sets the thread count and what else is global to the process.
pub fn prepare_process(threads: usize) {
    tch::set_num_threads(threads as i32);
    libtorch::forbid_tf32();
    libtorch::allocate_with_mimalloc();
}

/// Whether the tensor is fp32 on a CPU. All others go to libtorch's operators.
pub fn has_own_kernels(tensor: &Tensor) -> bool {
    (tensor.device(), tensor.kind()) == (Device::Cpu, Kind::Float)
}

/// Copies `values` to the device without waiting for the work that is queued there.
pub fn upload<T: Element>(values: &[T], shape: &[i64], device: Device) -> Tensor {
    let host = Tensor::from_slice(values).view(shape);
    if device == Device::Cpu { host } else { libtorch::pinned(host).to_device_(device, T::KIND, true, false) }
}

/// All of a tensor's values, in row-major order. This waits for the device.
pub fn download<T: Element + Copy>(tensor: &Tensor) -> Vec<T> {
    super::calls::note_read();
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
    assert_eq!(tensor.kind(), Kind::Float);
    bytemuck::cast_slice_mut(host_bytes_mut(tensor))
}

/// As [`host_values`], to read. No other view of it may be written meanwhile.
pub fn host_slice(tensor: &Tensor) -> &[f32] {
    assert_eq!(tensor.kind(), Kind::Float);
    bytemuck::cast_slice(host_bytes(tensor))
}

/// As [`host_values`], for a tensor of any type.
pub fn host_bytes_mut(tensor: &mut Tensor) -> &mut [u8] {
    // SAFETY: the borrow keeps the storage alive.
    unsafe { &mut *memory_of(tensor) }
}

pub fn host_bytes(tensor: &Tensor) -> &[u8] {
    // SAFETY: as above.
    unsafe { &*memory_of(tensor) }
}

fn memory_of(tensor: &Tensor) -> *mut [u8] {
    assert!(tensor.device() == Device::Cpu && tensor.is_contiguous());
    let start = if tensor.numel() == 0 { std::ptr::dangling_mut::<u64>().cast() } else { tensor.data_ptr().cast() };
    std::ptr::slice_from_raw_parts_mut(start, tensor.numel() * tensor.kind().elt_size_in_bytes())
}

/// Calls `job` with each chunk's offset and the chunk, on libtorch's threads.
pub fn for_each_chunk<T: Send>(values: &mut [T], size: usize, job: impl Fn(usize, &mut [T]) + Sync) {
    let chunks: Vec<Mutex<&mut [T]>> = values.chunks_mut(size).map(Mutex::new).collect();
    libtorch::parallel_for(chunks.len(), |index| {
        job(index * size, &mut chunks[index].lock().expect("each chunk has one thread"))
    });
}
