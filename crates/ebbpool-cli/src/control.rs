//! `ebbpool trim` and `ebbpool limit`, which act on the pools of a running program.

use std::fmt;

use clap::value_parser;
use ebbpool::internal::{Action, Bytes, PoolStatus, send_to_process};
use ebbpool::{Backend, Error, Size};
use serde::Serialize;

use crate::failure::{Failure, Result};
use crate::output::{self, printable};
use crate::top::Row;

#[derive(clap::Args)]
pub struct ProcessArgs {
    /// The process, as `ebbpool top` shows it
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pid: u32,

    /// Only its pools on this GPU, by the number that it has in that process
    #[arg(long, value_name = "N")]
    device: Option<u32>,

    /// Print one JSON object, and nothing else
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct LimitArgs {
    #[command(flatten)]
    process: ProcessArgs,

    /// The most that each pool may hold, such as 8GiB or 50%, or none
    #[arg(value_parser = parse_limit)]
    size: NewLimit,
}

#[derive(Clone, Copy)]
struct NewLimit(Option<Size>);

fn parse_limit(text: &str) -> ebbpool::Result<NewLimit> {
    (!text.eq_ignore_ascii_case("none")).then(|| text.parse()).transpose().map(NewLimit)
}

pub fn trim(args: &ProcessArgs) -> Result<()> {
    act(args, Action::Trim).map(drop)
}

pub fn limit(args: &LimitArgs) -> Result<()> {
    for pool in act(&args.process, Action::Limit(args.size.0))? {
        if pool.limit_bytes.is_some_and(|limit| pool.live_bytes > limit) {
            let live = Bytes(pool.live_bytes);
            output::remark(
                "warning",
                format!("{live} is live, which is above the limit: the program may run out of memory"),
            );
        }
    }
    Ok(())
}

fn act(&ProcessArgs { pid, device, json }: &ProcessArgs, action: Action) -> Result<Vec<PoolStatus>> {
    let quote = |error: Error| {
        let text = format!("process {pid}: {}", printable(&error));
        if matches!(error, Error::InvalidArgument(_)) { Error::InvalidArgument(text) } else { Error::Unavailable(text) }
    };
    let mut pools = Vec::new();
    for answer in send_to_process(pid, action, device)? {
        pools.extend(answer.pools.map_err(quote)?);
    }
    if pools.is_empty() {
        let place = device.map(|device| format!(" on GPU {device}")).unwrap_or_default();
        return Err(Failure::Input(format!(
            "process {pid} has no pool{place} that you can reach: it may have ended, be another user's, or have `control` \
             off. `ebbpool top` lists those that you can"
        )));
    }
    let changed = |pool: &PoolStatus| Changed {
        row: Row::new(pid, pool),
        released_bytes: pool.released_bytes,
        pending_bytes: pool.pending_bytes,
        status: *pool,
    };
    output::print(&Outcome { pools: pools.iter().map(changed).collect() }, json).map(|()| pools)
}

#[derive(Serialize)]
struct Outcome {
    pools: Vec<Changed>,
}

#[derive(Serialize)]
struct Changed {
    #[serde(flatten)]
    row: Row,
    released_bytes: u64,
    pending_bytes: u64,
    #[serde(skip)]
    status: PoolStatus,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Changed { status: pool, .. } in &self.pools {
            let place =
                if pool.backend == Backend::Cuda { format!("GPU {}", pool.device) } else { pool.backend.to_string() };
            let [released, live, held] = [pool.released_bytes, pool.live_bytes, pool.held_bytes].map(Bytes);
            let limit = pool.limit_bytes.map_or("none".into(), |bytes| Bytes(bytes).to_string());
            write!(f, "{place}: released {released}; live {live}, held {held}, limit {limit}")?;
            if pool.pending_bytes > 0 {
                write!(f, ". Queued work may still use {} more", Bytes(pool.pending_bytes))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
