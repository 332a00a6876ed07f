//! Any bytes are refused, or give a sound trace that is the same with details as without.

#![no_main]

#[path = "../../crates/ebbpool-trace/tests/common/invariants.rs"]
mod invariants;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| invariants::check_every_choice(bytes));
