//! A TorchScript module, through `script.cpp`.

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;

use anyhow::{Result, anyhow};
use tch::Tensor;
use torch_sys::C_tensor;

use super::libtorch::message_of;

type Visit = unsafe extern "C" fn(*mut c_void, *const c_char, *mut C_tensor);

unsafe extern "C" {
    fn fedmpi_script_load(path: *const c_char, module: *mut *mut c_void, inputs: *mut usize) -> *mut c_char;
    fn fedmpi_script_free(module: *mut c_void);
    fn fedmpi_script_list(module: *mut c_void, buffers: bool, state: *mut c_void, visit: Visit);
    fn fedmpi_script_run(
        module: *mut c_void,
        training: bool,
        inputs: *const *const C_tensor,
        count: usize,
        output: *mut C_tensor,
    ) -> *mut c_char;
    fn fedmpi_script_save(module: *mut c_void, path: *const c_char) -> *mut c_char;
}

pub struct Script {
    module: *mut c_void,
    /// How many arguments its `forward` takes.
    pub inputs: usize,
}

impl Script {
    pub fn load(path: &Path) -> Result<Self> {
        let (path, mut script) =
            (CString::new(path.as_os_str().as_encoded_bytes())?, Self { module: std::ptr::null_mut(), inputs: 0 });
        // SAFETY: here and below, the pointers are to live values of the types that `script.cpp` names.
        check(unsafe { fedmpi_script_load(path.as_ptr(), &raw mut script.module, &raw mut script.inputs) })
            .map(|()| script)
    }

    /// The module's own tensors, by their names in its `state_dict`.
    pub fn parameters(&self) -> Vec<(String, Tensor)> {
        self.list(false)
    }

    pub fn buffers(&self) -> Vec<(String, Tensor)> {
        self.list(true)
    }

    /// Of a tuple, it gives the first.
    pub fn run(&self, inputs: &[Tensor], training: bool) -> Result<Tensor> {
        let (inputs, mut output) = (Vec::from_iter(inputs.iter().map(Tensor::as_ptr)), Tensor::new());
        check(unsafe { fedmpi_script_run(self.module, training, inputs.as_ptr(), inputs.len(), output.as_mut_ptr()) })
            .map(|()| output)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let path = CString::new(path.as_os_str().as_encoded_bytes())?;
        check(unsafe { fedmpi_script_save(self.module, path.as_ptr()) })
    }

    fn list(&self, buffers: bool) -> Vec<(String, Tensor)> {
        unsafe extern "C" fn visit(found: *mut c_void, name: *const c_char, tensor: *mut C_tensor) {
            // SAFETY: `found` is the list below.
            unsafe {
                (*found.cast::<Vec<(String, Tensor)>>())
                    .push((CStr::from_ptr(name).to_string_lossy().into_owned(), Tensor::clone_from_ptr(tensor)))
            }
        }
        let mut found = Vec::<(String, Tensor)>::new();
        unsafe { fedmpi_script_list(self.module, buffers, (&raw mut found).cast(), visit) };
        found
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        unsafe { fedmpi_script_free(self.module) }
    }
}

/// The interpreter's message is two stack traces, and then the cause.
fn check(error: *mut c_char) -> Result<()> {
    message_of(error).map_or(Ok(()), |message| Err(anyhow!("{}", message.trim().lines().last().unwrap_or_default())))
}
