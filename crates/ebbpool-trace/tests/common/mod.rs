//! What the tests of the readers share.
#![allow(dead_code, reason = "each test file uses a part")]

pub mod invariants;
pub mod profiler;
pub mod python;

use ebbpool_trace::{Action, DeviceChoice, Error, Trace};

pub fn read(bytes: impl AsRef<[u8]>) -> Result<Trace, Error> {
    invariants::read_checked(bytes.as_ref(), DeviceChoice::Only)
}

pub fn refusal(bytes: impl AsRef<[u8]>) -> String {
    read(bytes).map(|trace| trace.figures().clone()).unwrap_err().to_string()
}

pub fn recorded(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../traces/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Each operation's size, negative for a free.
pub fn sizes(trace: &Trace) -> Vec<i64> {
    trace.ops().iter().map(|op| if op.action == Action::Free { -(op.size as i64) } else { op.size as i64 }).collect()
}

/// A site as `name@file:line`, with a space between frames.
pub fn site(trace: &Trace, site: u32) -> String {
    let details = trace.details();
    let frames = details.sites[site as usize].iter().map(|&frame| &details.frames[frame as usize]);
    frames.map(|frame| format!("{}@{}:{}", frame.name, frame.file, frame.line)).collect::<Vec<_>>().join(" ")
}

/// Each allocation's site.
pub fn sites(trace: &Trace) -> Vec<String> {
    trace.details().site_of.iter().map(|&index| site(trace, index)).collect()
}

/// `start`, and then `unit` for ever.
pub fn endless_refusal(start: &[u8], unit: &[u8]) -> String {
    struct Cycle(Vec<u8>, usize);
    impl std::io::Read for Cycle {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            let count = (&self.0[self.1..]).read(buffer)?;
            self.1 = (self.1 + count) % self.0.len();
            Ok(count)
        }
    }
    let input = std::io::Read::chain(start, Cycle(unit.repeat(4096), 0));
    ebbpool_trace::read(input, &Default::default()).map(drop).unwrap_err().to_string()
}
