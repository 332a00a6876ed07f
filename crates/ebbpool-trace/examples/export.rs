//! Writes a log's or a workload's operations to a flat file, for benchmarks in other languages.
//!
//! `export INPUT OUTFILE [--passes N] [--vary]`, where INPUT is a log's path, `-` for standard input,
//! or a workload's name. A record is 16 bytes, little-endian: `u64` size, `u32` slot, `u32` stream. Size 0 frees the
//! slot. If OUTFILE ends in `.csv`, it is a log in RMM's format instead.
//!
//! - `--passes N` writes the input N times, and ends each pass by freeing what it leaves live. Without it, those
//!   blocks are not freed.
//! - `--vary` scales each distinct size by its own factor of 1.00 to 1.10, drawn afresh for each pass. The same input
//!   always gives the same sizes.

use std::error::Error;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use ebbpool_trace::{Action, Op, ReadOptions, Trace, Workload};

#[derive(Default)]
struct Options {
    passes: Option<u32>,
    vary: bool,
}

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let Some((input, output, options)) = parse(&args) else {
        eprintln!("usage: export INPUT OUTFILE [--passes N] [--vary]");
        return ExitCode::from(2);
    };
    let result = load(input)
        .map_err(|error| format!("{input}: {error}"))
        .and_then(|trace| write(operations(&trace, &options), output).map_err(|error| format!("{output}: {error}")));
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("error: {message}");
            ExitCode::FAILURE
        }
    }
}

fn parse(args: &[String]) -> Option<(&str, &str, Options)> {
    let mut args = args.iter().map(String::as_str);
    let (input, output, mut options) = (args.next()?, args.next()?, Options::default());
    while let Some(flag) = args.next() {
        match flag {
            "--passes" => options.passes = Some(args.next()?.parse().ok().filter(|&passes| passes > 0)?),
            "--vary" => options.vary = true,
            _ => return None,
        }
    }
    Some((input, output, options))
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

fn operations(trace: &Trace, options: &Options) -> impl Iterator<Item = Op> {
    let mut ops = trace.ops().to_vec();
    if options.passes.is_some() {
        ops.extend(trace.leftovers());
    }
    (0..options.passes.unwrap_or(1)).flat_map(move |pass| {
        ops.clone().into_iter().map(move |mut op| {
            op.size = if options.vary { varied(op.size, pass) } else { op.size };
            op
        })
    })
}

/// The factor is a hash of the size and the pass, so blocks of one size stay alike, and a free matches its allocation.
fn varied(size: u64, pass: u32) -> u64 {
    let fraction = splitmix(splitmix(size) ^ u64::from(pass));
    size.saturating_add(((u128::from(size) * u128::from(fraction)) >> 64) as u64 / 10)
}

/// The SplitMix64 generator's first output for this seed.
fn splitmix(seed: u64) -> u64 {
    let x = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

fn write(mut ops: impl Iterator<Item = Op>, path: &str) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    if path.ends_with(".csv") {
        writeln!(file, "Thread,Time,Action,Pointer,Size,Stream")?;
        ops.try_for_each(|op| write_row(&mut file, op))?;
    } else {
        ops.try_for_each(|op| write_record(&mut file, op))?;
    }
    file.flush()
}

fn write_record(file: &mut impl Write, op: Op) -> io::Result<()> {
    let size = if op.action == Action::Allocate { op.size } else { 0 };
    file.write_all(&size.to_le_bytes())?;
    file.write_all(&op.slot.to_le_bytes())?;
    file.write_all(&u32::from(op.stream).to_le_bytes())
}

/// The pointer only names the slot, and there is no time. No stream gets a value of the default streams.
fn write_row(file: &mut impl Write, op: Op) -> io::Result<()> {
    let action = if op.action == Action::Allocate { "allocate" } else { "free" };
    let [pointer, stream] = [op.slot.into(), op.stream.into()].map(|index: u64| (index + 1) << 8);
    writeln!(file, "0,00:00:00.000000,{action},{pointer:#x},{},{stream:#x}", op.size)
}
