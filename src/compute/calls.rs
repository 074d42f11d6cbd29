//! Counting the operators that some work calls. On a GPU each is about one launch, and a read waits for all before it.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};

unsafe extern "C" {
    fn fedmpi_observe(
        state: *mut c_void,
        work: unsafe extern "C" fn(*mut c_void),
        enter: unsafe extern "C" fn(*const c_char),
        leave: extern "C" fn(),
    );
}

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static OPERATORS: Cell<usize> = const { Cell::new(0) };
    static READS: Cell<usize> = const { Cell::new(0) };
}

pub struct Calls {
    /// Without those that other operators call.
    pub operators: usize,
    /// Of a tensor's values, by the host.
    pub reads: usize,
}

pub(super) fn note_read() {
    READS.set(READS.get() + 1);
}

pub fn count_calls(mut work: &mut dyn FnMut()) -> Calls {
    unsafe extern "C" fn call(work: *mut c_void) {
        // SAFETY: it is the closure below.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() }
    }
    unsafe extern "C" fn enter(name: *const c_char) {
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            OPERATORS.set(OPERATORS.get() + 1);
            // SAFETY: libtorch gives a string that outlives the call.
            (unsafe { CStr::from_ptr(name) } == c"aten::item").then(note_read);
        }
    }
    extern "C" fn leave() {
        DEPTH.set(DEPTH.get() - 1);
    }
    let before = [OPERATORS.get(), READS.get()];
    // SAFETY: `work` outlives the call.
    unsafe { fedmpi_observe((&raw mut work).cast(), call, enter, leave) };
    Calls { operators: OPERATORS.get() - before[0], reads: READS.get() - before[1] }
}
