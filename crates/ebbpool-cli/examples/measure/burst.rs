//! A burst, and then no more calls. A second process asks for so much that it needs nine tenths of the burst too.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use ebbpool::{Device, Error, Pool, Resource, Stream, source};
use serde_json::{Value, json};

use crate::Result;

const BURST: u64 = 10 << 30;
const BLOCK: u64 = 64 << 20;
const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);

pub fn measure(device: &Device) -> Result<Value> {
    let (pool, stream) = (Pool::new(device)?, Stream::new(device)?);
    let mut command = Command::new(std::env::current_exe()?);
    // This process's own arguments, so that it opens the same device.
    command.args(std::env::args_os().skip(1)).arg("--neighbour");
    let mut neighbour = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut questions = neighbour.stdin.take().ok_or("no pipe")?;
    let mut answers = BufReader::new(neighbour.stdout.take().ok_or("no pipe")?).lines();
    let mut fits = |bytes: u64| -> Result<bool> {
        writeln!(questions, "{bytes}")?;
        Ok(answers.next().ok_or("the second process ended")??.parse()?)
    };
    // Once it answers, its own context is counted.
    fits(1)?;
    let wanted = device.memory()?.free_bytes - BURST / 10;

    let blocks = (0..BURST / BLOCK).map(|_| pool.allocate(BLOCK, &stream)).collect::<ebbpool::Result<Vec<_>>>()?;
    for block in blocks {
        // SAFETY: the block is live on this stream.
        unsafe { stream.fill(block.address(), BLOCK, 1) }?;
        pool.free(block, &stream)?;
    }
    let (start, fitted_at_once) = (Instant::now(), fits(wanted)?);
    let seconds_until = |free_bytes: u64| -> Result<Option<f64>> {
        while device.memory()?.free_bytes < free_bytes {
            if start.elapsed() > RELEASE_TIMEOUT {
                return Ok(None);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(Some(start.elapsed().as_secs_f64()))
    };
    let (most, all) = (seconds_until(wanted)?, seconds_until(wanted + BURST / 10 - BLOCK / 16)?);
    let fitted_later = fits(wanted)?;
    drop(questions);
    neighbour.wait()?;
    Ok(json!({
        "burst_bytes": BURST,
        "nine_tenths_back_s": most,
        "all_back_s": all,
        "neighbour_fitted_at_once": fitted_at_once,
        "neighbour_fitted_later": fitted_later,
    }))
}

/// Answers each size on standard input with whether it could be allocated.
pub fn be_the_neighbour(device: &Device) -> Result<Value> {
    let (source, stream) = (source::Cuda::new(device)?, Stream::new(device)?);
    for line in io::stdin().lines() {
        let fitted = match source.allocate(line?.parse()?, &stream) {
            Ok(block) => source.free(block, &stream).map(|()| true)?,
            Err(Error::OutOfMemory(_)) => false,
            Err(error) => return Err(error.into()),
        };
        println!("{fitted}");
    }
    Ok(Value::Null)
}
