//! What `ebbpool run` shares with the processes under it.
//!
//! **This crate has no stable interface.** It exports no C symbol, so the command can link it.

pub mod outputs;
#[cfg(feature = "report")]
pub mod pages;
pub mod stderr;
pub mod stub;
pub mod variables;
