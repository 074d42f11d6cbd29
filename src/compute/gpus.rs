//! Which GPUs this process can see, and whether libtorch can use them.

use std::ffi::{c_int, c_uint};

use anyhow::{Context, Result, anyhow};
use libloading::Library;
use serde::{Deserialize, Serialize};
use tch::{Cuda, Device, Kind, Tensor};

const NO_DEVICE: c_int = 100;
const STUB_LIBRARY: c_int = 34;

/// A process's visible GPUs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpus {
    pub cards: Vec<Card>,
    /// Why libtorch cannot use them, if so.
    pub fault: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// The same in every process, unlike its number.
    pub id: [u8; 16],
    /// In bytes.
    pub memory: usize,
}

impl Gpus {
    /// Asks the driver itself, since libtorch reports a driver that is too old as "no GPUs".
    pub fn visible() -> Self {
        // SAFETY: NVIDIA's driver library is safe to load, and stays loaded because libtorch will use it.
        let Ok(driver) = (unsafe { Library::new("libcuda.so.1") }) else { return Self::default() };
        Self::ask(Box::leak(Box::new(driver)))
            .unwrap_or_else(|fault| Self { cards: Vec::new(), fault: Some(fault.to_string()) })
    }

    fn ask(driver: &Library) -> Result<Self> {
        let (mut count, mut version) = (0, 0);
        // SAFETY: the signatures are those of the CUDA driver API.
        let cards = unsafe {
            match driver.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit")?(0) {
                0 => {}
                NO_DEVICE | STUB_LIBRARY => return Ok(Self::default()),
                code => return Err(anyhow!("the NVIDIA driver does not start (CUDA error {code})")),
            }
            driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDeviceGetCount")?(&raw mut count);
            driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDriverGetVersion")?(&raw mut version);
            let total = driver.get::<unsafe extern "C" fn(*mut usize, c_int) -> c_int>(b"cuDeviceTotalMem_v2")?;
            let uuid = driver
                .get::<unsafe extern "C" fn(*mut [u8; 16], c_int) -> c_int>(b"cuDeviceGetUuid_v2")
                .context("its driver is older than CUDA 11.4")?;
            let describe = |device| {
                let mut card = Card::default();
                total(&raw mut card.memory, device);
                uuid(&raw mut card.id, device);
                card
            };
            (0..count).map(describe).collect()
        };
        if count > 0 {
            load_gpu_support()?;
        }
        let fault = (Cuda::device_count() < i64::from(count)).then(|| {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            format!(
                "its driver supports CUDA {major}.{minor}, and this libtorch was built for a later CUDA or for none"
            )
        });
        Ok(Self { cards, fault })
    }
}

/// libtorch's GPU half would double the start of a process that has no GPU. libtorch looks for it only once, so this
/// must come before any other use.
pub fn load_gpu_support() -> Result<()> {
    // SAFETY: it is of the libtorch that is loaded already, and stays loaded.
    let library = unsafe { Library::new("libtorch.so") }
        .map_err(|error| anyhow!("libtorch's GPU libraries do not load: {:#}", anyhow!(error)))?;
    std::mem::forget(library);
    Ok(())
}

/// Runs one kernel, which fails on a GPU that libtorch has no code for or that another process holds alone.
pub fn prove_usable(device: Device) -> Result<()> {
    let attempt = Tensor::f_ones([1], (Kind::Float, device)).and_then(|one| one.f_double_value(&[0]));
    attempt.map(drop).map_err(|error| anyhow!("{}", error.to_string().lines().next().unwrap_or_default()))
}
