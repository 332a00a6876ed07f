//! Times the reading of a file: `read_time FILE [--details]` prints the best of five runs.

use std::error::Error;
use std::fs::File;
use std::time::Instant;

use ebbpool_trace::ReadOptions;

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let mut options = ReadOptions::default();
    let path = match &args[..] {
        [path] => path,
        [path, flag] if flag == "--details" => {
            options.details = true;
            path
        }
        _ => return Err("usage: read_time FILE [--details]".into()),
    };
    let (mut best, mut ops) = (f64::INFINITY, 0);
    for _ in 0..5 {
        let start = Instant::now();
        ops = ebbpool_trace::read(File::open(path)?, &options)?.ops().len();
        best = best.min(start.elapsed().as_secs_f64());
    }
    println!("{ops} operations in {best:.2} s: {:.1} million a second", ops as f64 / best / 1e6);
    Ok(())
}
