//! Small programs on the real pool over `sim`, with shuttle choosing which thread runs at every lock, atomic and driver
//! call. Run them with `scripts/test-interleavings`.
//!
//! A schedule fails on a deadlock, a thread that never gets what it polls for, a violation, a broken invariant, a count
//! that is off, a leak, or an out-of-memory error while there was room.
#![cfg(shuttle)]

mod captures;
mod clients;
mod hooks;
mod releases;
mod slow_path;
mod world;
