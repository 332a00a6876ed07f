//! The readers and the generators, through the crate's public interface.

#[path = "../common/mod.rs"]
mod common;
mod data;
mod details;
mod devices;
mod foreign;
mod lifetimes;
mod logs;
mod profiles;
mod snapshots;
mod viewer;
mod workloads;
