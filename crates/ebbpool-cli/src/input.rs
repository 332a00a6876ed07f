//! Reads the log that the user named, and says what had to be skipped in it.

use std::fs::File;
use std::io;
use std::path::Path;

use ebbpool_trace::{DeviceChoice, Error, Figures, ReadOptions, Trace};

use crate::failure::{Failure, Result};
use crate::output::{count, remark};
use crate::progress::Progress;

/// What to call the log in messages.
pub fn name(path: &Path) -> String {
    if is_stdin(path) { "standard input".into() } else { path.display().to_string() }
}

pub fn read(path: &Path, device: Option<u32>) -> Result<Trace> {
    let mut options = ReadOptions::default();
    options.device = device.map_or(DeviceChoice::Only, DeviceChoice::Number);
    read_with(path, &options)
}

pub fn read_with(path: &Path, options: &ReadOptions) -> Result<Trace> {
    let trace = open_and_read(path, options).map_err(|error| {
        let hint = match error {
            Error::SeveralDevices { .. } | Error::NoSuchDevice { .. } => "; choose one with --log-device",
            Error::Io(_) if path.to_string_lossy().parse::<ebbpool_trace::Workload>().is_ok() => {
                "; for the workload of that name, put --workload before it"
            }
            _ => "",
        };
        Failure::Input(format!("{}: {error}{hint}", name(path)))
    })?;
    warn_of_gaps(trace.figures());
    Ok(trace)
}

pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

fn open_and_read(path: &Path, options: &ReadOptions) -> std::result::Result<Trace, Error> {
    if is_stdin(path) {
        return ebbpool_trace::read(io::stdin().lock(), options);
    }
    let file = File::open(path)?;
    let progress = Progress::new("reading", file.metadata()?.len());
    ebbpool_trace::read(progress.counting(file), options)
}

fn warn_of_gaps(figures: &Figures) {
    match figures.cut_off_line {
        Some(line) if figures.compression_cut => remark(
            "warning",
            format_args!("the compressed data is cut off at line {line}; the lines before are used, with no checksum"),
        ),
        Some(line) => remark("warning", format_args!("line {line}, the last, is cut off and was skipped")),
        None if figures.incomplete => {
            remark("warning", "the log did not end normally, so it may lack the program's peak")
        }
        None => {}
    }
    if let Some(line) = figures.unended_line {
        remark("warning", format_args!("line {line} was used, but has no line end, so its last number may be cut off"));
    }
    for (number, what) in [
        (figures.unmatched_frees, "frees of pointers that were not live, skipped"),
        (figures.missing_frees, "allocations at a pointer still live, taken to end the earlier block"),
        (figures.never_live, "buffers whose upper equals their lower, skipped"),
    ] {
        if number > 0 {
            remark("warning", format_args!("{what}: {}", count(number)));
        }
    }
    if figures.allocations == 0 {
        remark("warning", "the log has no allocations to replay");
    }
}
