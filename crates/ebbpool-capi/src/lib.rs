//! The C interface. The doc comments here become `ebbpool.h`, and the Python and Julia packages use nothing else.
//!
//! **This crate has no stable Rust interface.** Use `ebbpool`, or the C library that `ebbpool-c` builds.
//!
//! Every function's safety contract is the same: a pointer is null or valid for what the header says of it, and a
//! stream is a live stream of the pool's device. No panic leaves one.
//!
//! `runtime` has the state and the logic. `abi` has the exported functions, which check their arguments and call it.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod runtime;

mod abi;

pub use abi::*;
// For the Python package, which keeps state beside ours.
pub use {ebbpool::internal::ProcessLocal, runtime::lock::locked};
