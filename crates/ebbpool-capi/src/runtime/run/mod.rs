//! What a process under `ebbpool run` does at its end: it finishes its logs, writes its pages and prints its statistics.
//!
//! It is here, in the primary instance, so that it sees every pool and happens once, whoever made the pools and whoever
//! asks. The child of a fork stays in the run, with none of its parent's pools.

mod termination;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use ebbpool::internal::ProcessLocal;
#[cfg(feature = "report")]
use ebbpool_run::pages::Pages;
use ebbpool_run::stderr::{self, say};
use ebbpool_run::variables;

use crate::runtime::default_pools::{default_pools, on_reset};
use crate::runtime::lock::locked;
use crate::runtime::log::{self, all_logs};
use crate::runtime::pool::{ebbpool_pool, on_creation};

const UNUSED: &str = "nothing was allocated from a default pool in this process";

/// The calls of `cuMemAlloc` and `cuMemFree` that went to the driver.
#[repr(C)]
pub struct PlainCalls {
    /// How many there were.
    pub count: u64,
    /// How long they took together.
    pub seconds: f64,
}

struct Run {
    first_process: u32,
    wants_stats: bool,
    #[cfg(feature = "report")]
    pages: Option<Pages>,
}

static RUN: OnceLock<Run> = OnceLock::new();
static PLAIN_CALLS: OnceLock<extern "C" fn() -> PlainCalls> = OnceLock::new();
/// Whether a pool of this process has had its page and statistics already.
static FINISHED_EARLY: ProcessLocal<AtomicBool> = ProcessLocal::new();

pub fn start(plain_calls: Option<extern "C" fn() -> PlainCalls>) {
    let Some(first_process) = variables::first_process() else { return };
    plain_calls.map(|counter| PLAIN_CALLS.set(counter));
    RUN.get_or_init(|| {
        stderr::remember();
        log::join_run(first_process);
        finish_at_exit();
        on_creation(prepare);
        on_reset(finish_early);
        Run {
            first_process,
            wants_stats: variables::get(variables::STATS).is_some(),
            #[cfg(feature = "report")]
            pages: Pages::of_this_run(),
        }
    });
}

/// Runs when a pool has been made.
fn prepare() {
    // Exit handlers run in reverse, so this one comes before those of the driver and the logs.
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    if !REGISTERED.swap(true, SeqCst) {
        finish_at_exit();
    }
    if RUN.get().is_some_and(|run| run.wants_stats) {
        termination::arm(|| RUN.get().into_iter().for_each(Run::print_stats));
    }
}

/// Many programs reset the device just before they exit, and the pool will not be there then.
fn finish_early(pool: &ebbpool_pool) {
    if let Some(run) = RUN.get().filter(|_| is_used(pool)) {
        FINISHED_EARLY.get().store(true, SeqCst);
        #[cfg(feature = "report")]
        run.pages.iter().for_each(|pages| write_page(pages, pool, false));
        if run.wants_stats {
            say(describe(pool));
        }
    }
}

fn finish_at_exit() {
    extern "C" fn handler() {
        let _ = std::panic::catch_unwind(finish);
    }
    // SAFETY: the library is never unloaded.
    unsafe { libc::atexit(handler) };
}

pub fn finish() {
    static FINISHED: ProcessLocal<AtomicBool> = ProcessLocal::new();
    if let Some(run) = RUN.get()
        && !FINISHED.get().swap(true, SeqCst)
    {
        all_logs().iter().for_each(|log| log.finish());
        #[cfg(feature = "report")]
        run.pages.iter().for_each(|pages| run.write_pages(pages));
        if run.wants_stats {
            run.print_stats();
        }
        if let Some(stream) = log::denied().filter(|_| !used_pools().is_empty()) {
            say(format_args!("this process has no log, as {} is the first process's", stream.display()));
        }
    }
    termination::end_if_terminated();
}

impl Run {
    fn is_first(&self) -> bool {
        self.first_process == std::process::id()
    }

    /// They are those of the default pools. If this process used none, they are from its other pools' logs.
    #[cfg(feature = "report")]
    fn write_pages(&self, pages: &Pages) {
        let (pools, logs) = (used_pools(), all_logs());
        let entries: Vec<_> = logs.iter().filter_map(|log| log.entry().map(Into::into)).collect();
        pools.iter().enumerate().for_each(|(index, pool)| write_page(pages, pool, index > 0));
        let has_page = !pools.is_empty() || FINISHED_EARLY.get().load(SeqCst) || pages.write_from_logs(&entries);
        logs.iter().for_each(|log| log.close());
        if self.is_first() {
            if !has_page {
                say(format_args!("{UNUSED}, so it has no report"));
            }
            pages.write_for_the_dead();
        }
    }

    /// Once, though a worker of a pool is often terminated just as it exits.
    fn print_stats(&self) {
        static PRINTED: ProcessLocal<Mutex<bool>> = ProcessLocal::new();
        let mut printed = locked(PRINTED.get());
        if std::mem::replace(&mut *printed, true) {
            return;
        }
        let pools = used_pools();
        pools.iter().for_each(|pool| say(describe(pool)));
        if pools.is_empty() && self.is_first() && !FINISHED_EARLY.get().load(SeqCst) {
            say(UNUSED);
        }
        if let Some(PlainCalls { count: count @ 1.., seconds }) = PLAIN_CALLS.get().map(|counter| counter()) {
            say(format_args!(
                "cudaMalloc and cudaFree went to the driver: calls {count}, time {:.1} ms. To serve them from the \
                 pool, try --cuda-malloc",
                seconds * 1e3
            ));
        }
    }
}

/// The default pools that have had a request, in the order of their devices.
fn used_pools() -> Vec<Arc<ebbpool_pool>> {
    let mut pools = default_pools().all();
    pools.retain(|pool| is_used(pool));
    pools.sort_by_key(|pool| pool.ordinal());
    pools
}

fn is_used(pool: &ebbpool_pool) -> bool {
    let stats = pool.core().stats();
    stats.allocations > 0 || stats.failed_allocations > 0
}

#[cfg(feature = "report")]
fn write_page(pages: &Pages, pool: &ebbpool_pool, names_device: bool) {
    let (entry, tag) = (pool.log().and_then(|log| log.entry()), format!("gpu{}", pool.ordinal()));
    let page = crate::runtime::report::page(pool).map_err(|failure| std::io::Error::other(failure.to_string()));
    if let Err(error) = page.and_then(|page| pages.write(&page, entry, names_device.then_some(&tag))) {
        say(format_args!("there is no report: {error}"));
    }
}

fn describe(pool: &ebbpool_pool) -> String {
    let (stats, mib) = (pool.core().stats(), |bytes: u64| bytes as f64 / f64::from(1 << 20));
    let spilled =
        (stats.peak_spilled_bytes > 0).then(|| format!(", peak spilled {:.1} MiB", mib(stats.peak_spilled_bytes)));
    format!(
        "{}: peak live {:.1} MiB, peak held {:.1} MiB, given back {:.1} MiB, allocations {}, failed {}, collections {}{}",
        pool.gpu().map_or("host".into(), |gpu| format!("GPU {gpu}")),
        mib(stats.peak_live_bytes),
        mib(stats.peak_held_bytes),
        mib(stats.released_bytes),
        stats.allocations,
        stats.failed_allocations,
        stats.collections,
        spilled.unwrap_or_default(),
    )
}
