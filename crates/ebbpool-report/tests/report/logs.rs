//! Logs to report on.

use std::fmt::Write;
use std::fs::File;
use std::io::Read;

use ebbpool_report::Report;
use ebbpool_trace::{DeviceChoice, ReadOptions, Trace};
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
