//! The command's benchmark of threads, on each kind of stream.

use ebbpool::{Pool, Stream};
use ebbpool_cli::internal::{Target, throughput};
use ebbpool_kernels::Kernels;
use serde_json::{Value, json};

use crate::Result;

/// `case` is a kind and a number of threads, such as `raw:8`. The kinds are:
///
/// - `attached`: one pool, and a stream for each thread.
/// - `raw`: the same, but the pool is given only the streams' values.
/// - `shared`: one pool and one stream.
/// - `private`: a pool and a stream for each thread. They share nothing, so this is how far the machine scales.
pub fn measure(target: &Target, kernels: Option<&Kernels>, case: &str) -> Result<Value> {
    let unknown = || format!("{case:?} is not attached, raw, shared or private, a colon and a number of threads");
    let (kind, threads) = case.split_once(':').ok_or_else(unknown)?;
    let threads = threads.parse().ok().filter(|threads| (1..=1024).contains(threads)).ok_or_else(unknown)?;
    let owned = target.streams(threads)?;
    let (pools, streams) = match kind {
        "attached" => (1, owned.clone()),
        // SAFETY: they are this device's, and `owned` outlives them.
        "raw" => (1, owned.iter().map(|stream| unsafe { Stream::raw(&target.device, stream.as_raw()) }).collect()),
        "shared" => (1, vec![owned[0].clone(); threads]),
        "private" => (threads, owned.clone()),
        _ => return Err(unknown().into()),
    };
    let pools = (0..pools).map(|_| Pool::new(&target.device)).collect::<ebbpool::Result<Vec<_>>>()?;
    let (ops_per_s, driver_calls) = throughput(&pools, &streams, kernels)?;
    Ok(json!({ "ops_per_s": ops_per_s, "driver_calls": driver_calls }))
}
