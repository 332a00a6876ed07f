//! The few CUDA kernels that ebbpool's command and GPU tests run: one that spins, one that writes
//! or checks a block's marks, and one that holds up a stream until the host lets it go.
//!
//! **This crate has no stable Rust interface.** It serves the `ebbpool` command, and any release may change it.
//!
//! They are PTX, loaded through the driver at run time, so the build needs no CUDA. Streams are raw
//! `CUstream` values of the device's primary context. This crate knows nothing of the pool.

mod driver;
mod gate;
mod kernels;
mod marks;

pub use gate::Gate;
pub use kernels::Kernels;
pub use marks::{Mark, marks};

/// Why a kernel could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver's library is missing, or too old.
    #[error("the CUDA driver cannot be loaded: {0}")]
    NoDriver(String),

    /// The driver refused a call.
    #[error("{call} failed with {name} ({code})")]
    Driver {
        /// The function called.
        call: &'static str,
        /// Its `CUresult`.
        code: i32,
        /// The driver's name for that.
        name: String,
    },

    /// Every gate is in use.
    #[error("{} gates are closed already; open one first", gate::WORDS)]
    TooManyGates,
}
