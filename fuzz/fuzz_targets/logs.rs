//! Any bytes are refused, or give a sound trace that is the same with details as without.

#![no_main]

#[path = "../../crates/ebbpool-trace/tests/common/invariants.rs"]
mod invariants;

use ebbpool_trace::Error;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(Error::SeveralDevices { found }) = invariants::read_checked(bytes, None) {
        let chosen = invariants::read_checked(bytes, found.last().copied());
        assert!(!matches!(chosen, Err(Error::SeveralDevices { .. } | Error::NoSuchDevice { .. })));
    }
});
