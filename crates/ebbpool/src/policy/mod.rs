//! Decisions, as pure functions of sizes, counts and times. Nothing here has a lock, a driver or a clock.

pub(crate) mod alias_plan;
mod budget;
mod config;
pub(crate) mod decay;
pub(crate) mod defrag;
mod gc_pacing;
pub(crate) mod offload;
mod request;

pub(crate) use budget::{RemapBudget, TokenBucket};
pub(crate) use config::Config;
pub use decay::Release;
pub(crate) use gc_pacing::Pacer;
pub(crate) use request::{CLIENT_ALIGN, Class, ClassLimits, MAX_SIZE, Request};
