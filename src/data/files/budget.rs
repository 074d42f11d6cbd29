//! The limit on how far a file may expand as it is read.

use anyhow::{Context, Result};

const MOST_EXPANSION: usize = 100;
const ALLOWANCE: usize = 256 << 20;

pub struct Budget {
    left: usize,
}

impl Budget {
    /// For a file of this many bytes.
    pub fn new(bytes: usize) -> Self {
        Self { left: bytes.saturating_mul(MOST_EXPANSION).saturating_add(ALLOWANCE) }
    }

    pub fn left(&self) -> usize {
        self.left
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        let refusal = || {
            format!(
                "it expands past the limit of {MOST_EXPANSION} times its size and {} MiB; save it unpacked",
                ALLOWANCE >> 20
            )
        };
        self.left = self.left.checked_sub(bytes).with_context(refusal)?;
        Ok(())
    }
}
