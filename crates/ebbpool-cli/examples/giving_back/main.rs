//! The measurements of `bench/peers` that a replay cannot make. Each prints one JSON object.
//!
//! - `giving_back switches INPUT`: what automatic release and tracking cost, on a log or a workload.
//! - `giving_back burst`: how soon an idle pool returns a burst, and whether another process can have it.

mod burst;
mod switches;

use std::error::Error;
use std::process::ExitCode;

use ebbpool::Device;
use serde_json::Value;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    match run(&std::env::args().skip(1).collect::<Vec<_>>()) {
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

fn run(args: &[String]) -> Result<Value> {
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["switches", input] => switches::measure(&Device::auto(0)?, input),
        ["burst"] => burst::measure(&Device::cuda(0)?),
        [burst::NEIGHBOUR] => burst::be_the_neighbour(&Device::cuda(0)?),
        _ => Err("usage: giving_back (switches INPUT | burst)".into()),
    }
}
