//! How time and bookkeeping grow with the number of live blocks, under the same steady churn:
//! free a random block, allocate one of a random size.

use std::fmt;

use ebbpool::Pool;
use serde::Serialize;

use crate::failure::Result;
use crate::measure::{median, ns_per_op};
use crate::output::count;
use crate::progress::Progress;
use crate::replayer::{Replayer, Unwatched};
use crate::target::Target;

pub const BLOCKS: [u32; 2] = [1_000, 100_000];
/// Enough to replace nearly every block of the larger heap in each pass.
const STEPS: u32 = 300_000;
const PASSES: u32 = 15;

#[derive(Serialize)]
pub struct Row {
    blocks: u32,
    ns_per_op: f64,
    bookkeeping_bytes_per_block: f64,
}

pub fn run(target: &Target, progress: &Progress) -> Result<Vec<Row>> {
    progress.label("live blocks".into());
    BLOCKS.into_iter().map(|blocks| row(target, blocks).inspect(|_| progress.advance(1))).collect()
}

fn row(target: &Target, blocks: u32) -> Result<Row> {
    let (trace, streams) = (ebbpool_trace::churn(blocks, STEPS), target.streams(1)?);
    let pool = Pool::new(&target.device)?;
    let mut replayer = Replayer::new(&pool, &streams, &trace, Unwatched);
    // Untimed: the fill, and one pass of churn to fragment it.
    replayer.run(trace.ops())?;
    let churn = &trace.ops()[blocks as usize..];
    let passes = (0..PASSES).map(|_| replayer.time(churn, &Progress::hidden()));
    let time = median(passes.collect::<Result<Vec<_>>>()?);
    replayer.tally.require_no_failure()?;
    let bookkeeping_bytes = pool.stats().bookkeeping_bytes;
    replayer.finish()?;
    Ok(Row {
        blocks,
        ns_per_op: time.and_then(|time| ns_per_op(time, churn.len())).expect("there are passes and steps"),
        bookkeeping_bytes_per_block: bookkeeping_bytes as f64 / f64::from(blocks),
    })
}

pub fn show(f: &mut fmt::Formatter<'_>, rows: &[Row]) -> fmt::Result {
    writeln!(f, "\nSteady churn among live blocks of up to 64 KiB")?;
    writeln!(f, " blocks  ns/op  bookkeeping bytes a block")?;
    for Row { blocks, ns_per_op, bookkeeping_bytes_per_block: bytes } in rows {
        writeln!(f, "{:>7}{ns_per_op:>7.1}{bytes:>27.1}", count((*blocks).into()))?;
    }
    Ok(())
}
