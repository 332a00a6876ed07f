//! The measurements of `bench/peers` that the command does not make. Each prints one JSON object.

mod burst;
mod copy;
mod input;
mod latency;
mod switches;
mod threads;

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};
use ebbpool_cli::internal::{Target, TargetArgs};
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The measurements of bench/peers that the ebbpool command does not make
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    target: TargetArgs,
    #[command(subcommand)]
    measurement: Measurement,
}

#[derive(Subcommand)]
enum Measurement {
    /// What automatic release and tracking cost, on a log or a workload
    Switches { input: String },
    /// How soon an idle pool returns a burst, and whether another process can have it
    Burst {
        /// Be that other process
        #[arg(long, hide = true)]
        neighbour: bool,
    },
    /// Operations a second, for each case such as raw:8, attached:16, shared:16 or private:16
    Threads {
        #[arg(required = true)]
        cases: Vec<String>,
    },
    /// The time of single warm operations, on each log or workload
    Latency {
        /// For how long to time each
        milliseconds: u64,
        #[arg(required = true)]
        inputs: Vec<String>,
    },
    /// A copy between two blocks of a pool, against the same in cuMemAlloc memory
    Copy {
        #[arg(value_parser = clap::value_parser!(u64).range(32..=1 << 20))]
        mebibytes: u64,
    },
}

fn main() -> ExitCode {
    match run(&Args::parse()) {
        Ok(figures) => {
            println!("{figures}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(3)
        }
    }
}

fn run(args: &Args) -> Result<Value> {
    let target = Target::open(&args.target)?;
    let figures = match &args.measurement {
        Measurement::Switches { input } => switches::measure(&target, input)?,
        Measurement::Burst { neighbour: false } => burst::measure(&target.device)?,
        Measurement::Burst { neighbour: true } => burst::be_the_neighbour(&target.device)?,
        Measurement::Threads { cases } => {
            let kernels = target.kernels()?;
            each(cases, |case| threads::measure(&target, kernels.as_ref(), case))
        }
        Measurement::Latency { milliseconds, inputs } => {
            each(inputs, |input| latency::measure(&target, input, Duration::from_millis(*milliseconds)))
        }
        Measurement::Copy { mebibytes } => copy::measure(&target, mebibytes << 20)?,
    };
    target.check_violations()?;
    Ok(figures)
}

/// The figures for each of `names`, under that name. One that fails has its error there, and stops no other.
fn each(names: &[String], measure: impl Fn(&str) -> Result<Value>) -> Value {
    let failure = |error: Box<dyn Error>| json!({ "failure": "failed", "detail": error.to_string() });
    names.iter().map(|name| (name.clone(), measure(name).unwrap_or_else(failure))).collect()
}
