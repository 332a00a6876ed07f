//! `ebbpool top`: the pools of the user's running programs.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use ebbpool::internal::{Answer, Bytes, PoolStatus, list_pools};
use serde::Serialize;

use crate::failure::{Failure, Result};
use crate::output::{self, printable};

const REFRESH: Duration = Duration::from_secs(1);
/// Moves the cursor to the top, and clears the screen below it.
const CLEAR: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct TopArgs {
    /// Print one JSON object, and nothing else
    #[arg(long)]
    json: bool,

    /// Print one table, even on a terminal
    #[arg(long)]
    once: bool,
}

pub fn run(&TopArgs { json, once }: &TopArgs) -> Result<()> {
    let can_redraw = io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
    if json || once || !can_redraw {
        let listing = Listing::take()?;
        listing.failures.iter().for_each(|failure| output::remark("warning", failure));
        return output::print(&listing, json);
    }
    loop {
        let (listing, mut out) = (Listing::take()?, io::stdout().lock());
        let frame = fit(&[listing.to_string(), listing.failures.join("\n")].concat(), terminal_size());
        write!(out, "{CLEAR}{frame}").and_then(|()| out.flush()).map_err(Failure::Output)?;
        std::thread::sleep(REFRESH);
    }
}

/// Its rows and columns.
fn terminal_size() -> (usize, usize) {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the pointer is to a local of the type that this request writes.
    unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &mut size) };
    let known = |count: u16| if count == 0 { usize::MAX } else { count.into() };
    (known(size.ws_row), known(size.ws_col))
}

/// What would scroll the heading away is cut off.
fn fit(text: &str, (rows, columns): (usize, usize)) -> String {
    text.lines().take(rows - 1).flat_map(|line| line.chars().take(columns).chain(['\n'])).collect()
}

#[derive(Default, Serialize)]
struct Listing {
    pools: Vec<Row>,
    /// The processes whose pools are missing.
    unanswered: Vec<u32>,
    #[serde(skip)]
    failures: Vec<String>,
}

impl Listing {
    fn take() -> Result<Self> {
        let mut listing = Self::default();
        for Answer { pid, pools } in list_pools()? {
            match pools {
                Ok(pools) => listing.pools.extend(pools.iter().map(|pool| Row::new(pid, pool))),
                Err(error) => {
                    listing.unanswered.push(pid);
                    listing.failures.push(format!("process {pid}: {}", printable(error)));
                }
            }
        }
        Ok(listing)
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.pools.is_empty() && self.unanswered.is_empty() {
            return writeln!(f, "None of your running programs has a pool.");
        }
        let mut line = |[pid, device, live, held, limit, command]: [String; 6]| {
            writeln!(f, "{pid:>7}  {device:<14} {live:>11} {held:>11} {limit:>11}  {command}")
        };
        line(["PID", "DEVICE", "LIVE", "HELD", "LIMIT", "COMMAND"].map(String::from))?;
        for row in &self.pools {
            // Processes may number one GPU differently, so the start of its UUID follows.
            let device = match &row.gpu_uuid {
                Some(uuid) => format!("{} {}", row.device, &uuid[..12]),
                None if row.backend == "cuda" => row.device.to_string(),
                None => row.backend.clone(),
            };
            let [live, held, limit] = [Some(row.live_bytes), Some(row.held_bytes), row.limit_bytes]
                .map(|bytes| bytes.map_or("none".into(), |bytes| Bytes(bytes).to_string()));
            line([row.pid.to_string(), device, live, held, limit, printable(&row.command)])?;
        }
        Ok(())
    }
}

#[derive(Serialize)]
pub struct Row {
    pid: u32,
    device: u32,
    backend: String,
    gpu_uuid: Option<String>,
    live_bytes: u64,
    held_bytes: u64,
    limit_bytes: Option<u64>,
    command: String,
}

impl Row {
    pub fn new(pid: u32, pool: &PoolStatus) -> Self {
        let PoolStatus { device, live_bytes, held_bytes, limit_bytes, .. } = *pool;
        let (backend, gpu_uuid, command) = (pool.backend.to_string(), pool.gpu.map(uuid_text), command_of(pid));
        Self { pid, device, backend, gpu_uuid, live_bytes, held_bytes, limit_bytes, command }
    }
}

/// As `nvidia-smi -L` writes it.
fn uuid_text(uuid: u128) -> String {
    let digits = format!("{uuid:032x}");
    format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-"))
}

/// The start of its command line, with no directory before the program.
fn command_of(pid: u32) -> String {
    const LONGEST: usize = 200;
    let line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let line = String::from_utf8_lossy(&line);
    let (program, arguments) = line.split_once('\0').unwrap_or((&line, ""));
    let words = [program.rsplit('/').next().unwrap_or(program), arguments].join(" ").replace('\0', " ");
    words.trim_end().chars().take(LONGEST).collect()
}
