//! Which GPUs this process can see, and whether libtorch can use them.

use std::ffi::{c_int, c_uint};

use anyhow::{Result, anyhow};
use libloading::Library;
use serde::{Deserialize, Serialize};
use tch::{Cuda, Device, Kind, Tensor};

const NO_DEVICE: c_int = 100;
const STUB_LIBRARY: c_int = 34;

/// A process's visible GPUs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpus {
    /// Each one's total memory, in bytes.
    pub memory: Vec<usize>,
    /// Why libtorch cannot use them, if so.
    pub fault: Option<String>,
}

impl Gpus {
    /// Asks the driver itself, since libtorch reports a driver that is too old as "no GPUs".
    pub fn visible() -> Self {
        // SAFETY: NVIDIA's driver library is safe to load, and stays loaded because libtorch will use it.
        let Ok(driver) = (unsafe { Library::new("libcuda.so.1") }) else { return Self::default() };
        Self::ask(Box::leak(Box::new(driver)))
            .unwrap_or_else(|fault| Self { memory: Vec::new(), fault: Some(fault.to_string()) })
    }

    fn ask(driver: &Library) -> Result<Self> {
        let (mut count, mut version) = (0, 0);
        // SAFETY: the signatures are those of the CUDA driver API.
        let memory = unsafe {
            match driver.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit")?(0) {
                0 => {}
                NO_DEVICE | STUB_LIBRARY => return Ok(Self::default()),
                code => return Err(anyhow!("the NVIDIA driver does not start (CUDA error {code})")),
            }
            driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDeviceGetCount")?(&raw mut count);
            driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDriverGetVersion")?(&raw mut version);
            let total = driver.get::<unsafe extern "C" fn(*mut usize, c_int) -> c_int>(b"cuDeviceTotalMem_v2")?;
            let memory_of = |device| {
                let mut bytes = 0;
                total(&raw mut bytes, device);
                bytes
            };
            (0..count).map(memory_of).collect()
        };
        let fault = (Cuda::device_count() < i64::from(count)).then(|| {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            format!(
                "its driver supports CUDA {major}.{minor}, and this libtorch was built for a later CUDA or for none"
            )
        });
        Ok(Self { memory, fault })
    }
}

/// Runs one kernel, which fails on a GPU that libtorch has no code for or that another process holds alone.
pub fn prove_usable(device: Device) -> Result<()> {
    let attempt = Tensor::f_ones([1], (Kind::Float, device)).and_then(|one| one.f_double_value(&[0]));
    attempt.map(drop).map_err(|error| anyhow!("{}", error.to_string().lines().next().unwrap_or_default()))
}
