//! Logs to report on.

use std::fmt::Write;
use std::fs::File;
use std::io::Read;

use ebbpool::sim::Sim;
use ebbpool::{Pool, Stream};
use ebbpool_report::Report;
use ebbpool_trace::{Action, DeviceChoice, ReadOptions, Trace};
use serde_json::Value;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

pub fn read(input: impl Read) -> Trace {
    let mut options = ReadOptions::default();
    (options.device, options.details) = (DeviceChoice::FailedOrFullest, true);
    ebbpool_trace::read(input, &options).unwrap()
}

pub fn recorded(name: &str) -> Trace {
    read(File::open(format!("{}/../../traces/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap())
}

pub fn data_in(page: &str) -> Value {
    let (_, rest) = page.split_once("id=\"data\">").unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

pub fn data(report: &Report) -> Value {
    data_in(&report.page().unwrap())
}

#[track_caller]
pub fn assert_says(words: &impl ToString, parts: &[&str]) {
    let words = words.to_string();
    for part in parts {
        assert!(words.contains(part), "no {part:?} in {words}");
    }
}

/// As `ebbpool replay` would on the simulated device.
pub fn completes(trace: &Trace, limit: u64, passes: u32) -> bool {
    let device = Sim::new(80 << 30).device();
    let pool = Pool::builder(&device).limit(limit).build().unwrap();
    let streams: Vec<_> = (0..trace.figures().streams).map(|_| Stream::new(&device).unwrap()).collect();
    let mut blocks: Vec<_> = (0..trace.slots()).map(|_| None).collect();
    (0..passes).all(|_| {
        for (block, stream) in blocks.iter_mut().filter_map(Option::take) {
            pool.free(block, stream).unwrap();
        }
        trace.ops().iter().all(|op| {
            let (slot, stream) = (&mut blocks[op.slot as usize], &streams[usize::from(op.stream)]);
            match op.action {
                Action::Allocate => pool.allocate(op.size, stream).map(|block| *slot = Some((block, stream))).is_ok(),
                Action::Free => pool.free(slot.take().unwrap().0, stream).is_ok(),
            }
        })
    })
}

/// The log of an allocator that never reuses an address.
#[derive(Default)]
pub struct Log {
    rows: String,
    end: u64,
    pub label: String,
    pub seconds: u64,
}

impl Log {
    pub fn labelled(label: &str) -> Self {
        Self { label: label.into(), ..Self::default() }
    }

    pub fn allocate(&mut self, size: u64) -> u64 {
        let address = self.end + 256;
        self.end += size.next_multiple_of(256);
        self.row("allocate", address, size);
        address
    }

    pub fn free(&mut self, address: u64) {
        self.row("free", address, 1);
    }

    pub fn fail(&mut self, size: u64) {
        self.row("allocate failure", 0, size);
    }

    fn row(&mut self, action: &str, address: u64, size: u64) {
        let (minutes, seconds, label) = (self.seconds / 60, self.seconds % 60, &self.label);
        writeln!(self.rows, "00:{minutes:02}:{seconds:02}.000000,{action},{address:#x},{size},{label}").unwrap();
    }

    pub fn trace(&self) -> Trace {
        read("Time,Action,Pointer,Size,Label\n".as_bytes().chain(self.rows.as_bytes()))
    }

    pub fn report(&self) -> Report {
        Report::of_trace("made.csv", self.trace()).unwrap()
    }
}
