//! Safe forms of the calls in `libtorch.cpp`. Like tch's own, they panic on a libtorch error.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use memmap2::Mmap;
use tch::Tensor;
use torch_sys::C_tensor;

type Handle = *const C_tensor;
type Error = *mut c_char;

unsafe extern "C" {
    fn fedmpi_attach_backward(
        output: *mut C_tensor,
        inputs: *const Handle,
        count: usize,
        state: *mut c_void,
        call: unsafe extern "C" fn(*mut c_void, *mut C_tensor, *const *mut C_tensor),
        drop: unsafe extern "C" fn(*mut c_void),
    ) -> Error;
    fn fedmpi_assign(target: *mut C_tensor, source: Handle);
    fn fedmpi_backward(output: Handle, gradient: Handle) -> Error;
    fn fedmpi_add_scaled(target: Handle, other: Handle, scale: f64) -> Error;
    fn fedmpi_leaky_relu(output: *mut C_tensor, input: Handle, slope: f64) -> Error;
    fn fedmpi_sgd(
        values: Handle,
        gradient: Handle,
        velocity: Handle,
        lr: f64,
        momentum: f64,
        decay: f64,
        nesterov: bool,
    ) -> Error;
    fn fedmpi_adamw(
        values: Handle,
        gradient: Handle,
        mean: Handle,
        square: Handle,
        step: Handle,
        lr: f64,
        beta1: f64,
        beta2: f64,
        decay: f64,
        epsilon: f64,
    ) -> Error;
    fn fedmpi_parallel_for(count: i64, state: *const c_void, call: unsafe extern "C" fn(*const c_void, i64)) -> Error;
    fn fedmpi_set_allocator(take: extern "C" fn(usize) -> *mut c_void, release: unsafe extern "C" fn(*mut c_void));
    fn fedmpi_borrow_bytes(
        tensor: *mut C_tensor,
        bytes: *const u8,
        length: i64,
        owner: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
    ) -> Error;
    fn fedmpi_libtorch_version() -> *const c_char;
    fn fedmpi_pin(tensor: *mut C_tensor) -> Error;
    fn fedmpi_forbid_tf32() -> Error;
}

fn check(error: Error) {
    message_of(error).inspect(|message| panic!("{message}"));
}

pub(super) fn message_of(error: Error) -> Option<String> {
    // SAFETY: a non-null result is a string from `strdup` that we now own.
    (!error.is_null()).then(|| unsafe {
        let message = CStr::from_ptr(error).to_string_lossy().into_owned();
        libc::free(error.cast());
        message
    })
}

/// Makes `output` a function of `inputs` for autograd. `backward` maps the output's gradient to theirs.
pub fn attach_backward<const N: usize, F>(mut output: Tensor, inputs: [&Tensor; N], backward: F) -> Tensor
where
    F: FnOnce(&Tensor) -> [Option<Tensor>; N] + 'static,
{
    unsafe extern "C" fn call<const N: usize, F: FnOnce(&Tensor) -> [Option<Tensor>; N]>(
        state: *mut c_void,
        gradient: *mut C_tensor,
        results: *const *mut C_tensor,
    ) {
        // SAFETY: `state` is the box made below, there is a result for each input, and all outlive this call.
        unsafe {
            let backward = (*state.cast::<Option<F>>()).take().expect("a graph is walked backward once");
            for (index, input_gradient) in backward(&Tensor::clone_from_ptr(gradient)).iter().enumerate() {
                input_gradient.iter().for_each(|tensor| fedmpi_assign(*results.add(index), tensor.as_ptr()));
            }
        }
    }
    unsafe extern "C" fn release<F>(state: *mut c_void) {
        // SAFETY: the graph calls this once, when it is done with the box.
        drop(unsafe { Box::from_raw(state.cast::<Option<F>>()) });
    }
    let state = Box::into_raw(Box::new(Some(backward))).cast();
    let inputs = inputs.map(Tensor::as_ptr);
    // SAFETY: the handles are live, and the callbacks match the type behind `state`.
    check(unsafe {
        fedmpi_attach_backward(output.as_mut_ptr(), inputs.as_ptr(), N, state, call::<N, F>, release::<F>)
    });
    output
}

/// Runs the backward pass from `output`, whose own gradient is given.
pub fn backward(output: &Tensor, gradient: &Tensor) {
    // SAFETY: here and below, handles to live tensors are all that the call needs.
    check(unsafe { fedmpi_backward(output.as_ptr(), gradient.as_ptr()) });
}

/// `target += scale * other`, in one pass.
pub fn add_scaled(target: &Tensor, other: &Tensor, scale: f64) {
    check(unsafe { fedmpi_add_scaled(target.as_ptr(), other.as_ptr(), scale) });
}

/// tch's own has no slope to set.
pub fn leaky_relu(input: &Tensor, slope: f64) -> Tensor {
    let mut output = Tensor::new();
    check(unsafe { fedmpi_leaky_relu(output.as_mut_ptr(), input.as_ptr(), slope) });
    output
}

pub fn sgd(
    values: &Tensor,
    gradient: &Tensor,
    velocity: Option<&Tensor>,
    lr: f64,
    momentum: f64,
    decay: f64,
    nesterov: bool,
) {
    let velocity = velocity.map_or(ptr::null(), Tensor::as_ptr);
    check(unsafe { fedmpi_sgd(values.as_ptr(), gradient.as_ptr(), velocity, lr, momentum, decay, nesterov) });
}

pub fn adamw(tensors: [&Tensor; 5], lr: f64, [beta1, beta2]: [f64; 2], decay: f64, epsilon: f64) {
    let [values, gradient, mean, square, step] = tensors.map(Tensor::as_ptr);
    check(unsafe { fedmpi_adamw(values, gradient, mean, square, step, lr, beta1, beta2, decay, epsilon) });
}

/// Calls `job` with each index below `count` on libtorch's threads; a second pool would fight them for the cores.
pub fn parallel_for<F: Fn(usize) + Sync>(count: usize, job: F) {
    unsafe extern "C" fn call<F: Fn(usize)>(job: *const c_void, index: i64) {
        // SAFETY: `job` is borrowed for the whole loop, and is `Sync`.
        unsafe { (*job.cast::<F>())(index as usize) }
    }
    check(unsafe { fedmpi_parallel_for(count as i64, ptr::from_ref(&job).cast(), call::<F>) });
}

/// Gives CPU tensors their memory from mimalloc, which uses huge pages.
pub fn allocate_with_mimalloc() {
    extern "C" fn take(bytes: usize) -> *mut c_void {
        const ALIGNMENT: usize = 64;
        unsafe { libmimalloc_sys::mi_malloc_aligned(bytes, ALIGNMENT) }
    }
    // SAFETY: each tensor remembers how to free its own memory, so those that already exist are unharmed.
    unsafe { fedmpi_set_allocator(take, libmimalloc_sys::mi_free) }
}

/// Runs `work` with an allocator that returns nothing to the kernel: faulting large blocks in again at every step can
/// take a quarter of the time. What was freed before, as the data was read, is returned first.
pub fn keep_freed_memory<T>(work: impl FnOnce() -> T) -> T {
    use libmimalloc_sys::{mi_collect, mi_option_get, mi_option_purge_delay, mi_option_set};
    // SAFETY: these touch no memory that is in use.
    let usual = unsafe {
        mi_collect(true);
        let usual = mi_option_get(mi_option_purge_delay);
        mi_option_set(mi_option_purge_delay, -1);
        usual
    };
    let result = work();
    unsafe { mi_option_set(mi_option_purge_delay, usual) };
    result
}

/// A copy in page-locked memory. tch's own form passes an argument that libtorch warns about.
pub fn pinned(mut tensor: Tensor) -> Tensor {
    check(unsafe { fedmpi_pin(tensor.as_mut_ptr()) });
    tensor
}

/// cuDNN would otherwise round the inputs of fp32 convolutions to 10 bits.
pub fn forbid_tf32() {
    check(unsafe { fedmpi_forbid_tf32() });
}

/// A tensor that must not be written to. The mapping ends with its last view.
pub fn mapped_bytes(map: Mmap) -> Tensor {
    unsafe extern "C" fn release(map: *mut c_void) {
        // SAFETY: libtorch calls this once, with the box made below.
        drop(unsafe { Box::from_raw(map.cast::<Mmap>()) });
    }
    let (mut tensor, bytes, length) = (Tensor::new(), map.as_ptr(), map.len() as i64);
    check(unsafe {
        fedmpi_borrow_bytes(tensor.as_mut_ptr(), bytes, length, Box::into_raw(Box::new(map)).cast(), release)
    });
    tensor
}

pub fn libtorch_version() -> String {
    // SAFETY: it is a string literal.
    unsafe { CStr::from_ptr(fedmpi_libtorch_version()) }.to_string_lossy().into_owned()
}
