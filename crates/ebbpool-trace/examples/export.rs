//! Writes a log's or a workload's operations to a flat file, for benchmarks in other languages.
//!
//! `export INPUT OUTFILE`, where INPUT is a log's path, `-` for standard input, or a workload's
//! name. A record is 16 bytes, little-endian: `u64` size, `u32` slot, `u32` stream. Size 0 frees
//! the slot. Blocks that the input leaves live are not freed.

use std::error::Error;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use ebbpool_trace::{Action, ReadOptions, Trace, Workload};

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [input, output] = &args[..] else {
        eprintln!("usage: export INPUT OUTFILE");
        return ExitCode::from(2);
    };
    let result = load(input)
        .map_err(|error| format!("{input}: {error}"))
        .and_then(|trace| write(&trace, output).map_err(|error| format!("{output}: {error}")));
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("error: {message}");
            ExitCode::FAILURE
        }
    }
}

fn load(input: &str) -> Result<Trace, Box<dyn Error>> {
    let options = ReadOptions::default();
    if input == "-" {
        return Ok(ebbpool_trace::read(io::stdin(), &options)?);
    }
    match File::open(input) {
        Ok(file) => Ok(ebbpool_trace::read(file, &options)?),
        Err(_) if input.contains(':') => Ok(input.parse::<Workload>()?.generate()),
        Err(error) => Err(error.into()),
    }
}

fn write(trace: &Trace, path: &str) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    for op in trace.ops() {
        let size = match op.action {
            Action::Allocate => op.size,
            Action::Free => 0,
        };
        file.write_all(&size.to_le_bytes())?;
        file.write_all(&op.slot.to_le_bytes())?;
        file.write_all(&u32::from(op.stream).to_le_bytes())?;
    }
    file.flush()
}
