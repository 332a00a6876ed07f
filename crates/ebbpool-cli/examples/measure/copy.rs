//! A large copy within each kind of memory. The kinds take turns, so that a noisy device slows all alike.

use std::time::{Duration, Instant};

use ebbpool::{Block, Pool, Resource, Stream, source};
use ebbpool_cli::internal::{Target, median};
use serde_json::{Value, json};

use crate::Result;

const ROUNDS: usize = 15;
/// How many holes a stitched block is made of.
const PIECES: u64 = 16;
const SLACK: f64 = 0.03;

pub fn measure(target: &Target, bytes: u64) -> Result<Value> {
    let (device, stream) = (&target.device, Stream::new(&target.device)?);
    let (plain, pool) = (source::Cuda::new(device)?, Pool::new(device)?);
    let tight = Pool::builder(device).slack(SLACK).build()?;
    let between = make_holes(&tight, bytes / PIECES, &stream)?;
    let pairs = [pair(&plain, bytes, &stream)?, pair(&pool, bytes, &stream)?, pair(&tight, bytes, &stream)?];

    let mut times = [const { Vec::new() }; 3];
    // The first round is not counted, and each starts with another kind.
    for round in 0..=ROUNDS {
        for kind in (round..round + pairs.len()).map(|turn| turn % pairs.len()) {
            let time = copy(&pairs[kind], &stream)?;
            times[kind].extend((round > 0).then_some(time));
        }
    }
    let [plain_us, pool_us, stitched_us] = times.map(|times| median(times).map(|time| time.as_secs_f64() * 1e6));
    let figures = json!({
        "bytes": bytes,
        "plain_us": plain_us,
        "pool_us": pool_us,
        "stitched_us": stitched_us,
        "stitched_share": (tight.stats().pages_moved * device.page_size()) as f64 / (2 * bytes) as f64,
    });

    let [of_plain, of_pool, of_tight] = pairs;
    free(&plain, of_plain, &stream)?;
    free(&pool, of_pool, &stream)?;
    free(&tight, between.into_iter().chain(of_tight), &stream)?;
    Ok(figures)
}

/// Leaves enough holes of `len` bytes for two stitched blocks. Returns the live blocks between them.
fn make_holes(pool: &Pool, len: u64, stream: &Stream) -> Result<Vec<Block>> {
    let two = |_| pair(pool, len, stream).map(|[hole, kept]| (hole, kept));
    let (holes, kept): (Vec<_>, Vec<_>) = (0..2 * PIECES).map(two).collect::<Result<_>>()?;
    free(pool, holes, stream)?;
    Ok(kept)
}

fn pair(resource: &impl Resource, bytes: u64, stream: &Stream) -> Result<[Block; 2]> {
    Ok([resource.allocate(bytes, stream)?, resource.allocate(bytes, stream)?])
}

fn free(resource: &impl Resource, blocks: impl IntoIterator<Item = Block>, stream: &Stream) -> Result<()> {
    Ok(blocks.into_iter().try_for_each(|block| resource.free(block, stream))?)
}

fn copy([to, from]: &[Block; 2], stream: &Stream) -> Result<Duration> {
    let start = Instant::now();
    // SAFETY: both are live on this stream, and of one size.
    unsafe { stream.copy(to.address(), from.address(), from.size()) }?;
    stream.synchronize()?;
    Ok(start.elapsed())
}
