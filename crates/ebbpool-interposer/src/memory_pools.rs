//! The driver's memory pools. They stay real, so that their handles work everywhere, and we add our figures to theirs.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbpool_capi::*;

use crate::accounts::{Account, Source};
use crate::driver::{Opaque, Ordinal, SUCCESS, Status, UNKNOWN, fetch};
use crate::{captures, mode, pool, state};

const ON_DEVICE: c_int = 1;

const ALLOW_INTERNAL_DEPENDENCIES: c_int = 3;
const RELEASE_THRESHOLD: c_int = 4;
const RESERVED: c_int = 5;
const RESERVED_HIGH: c_int = 6;
const USED: c_int = 7;
const USED_HIGH: c_int = 8;

/// The driver gives a memory pool its memory in steps of this, and so rounds `maxSize` up.
const STEP: u64 = 32 << 20;

/// Whether a synchronization may have to release memory.
static HAS_THRESHOLDS: AtomicBool = AtomicBool::new(false);

/// `CUmemPoolProps`.
#[repr(C)]
pub struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: [c_int; 2],
    windows_attributes: usize,
    max_size: u64,
    /// Its usage, and whatever later drivers add.
    rest: [u8; 56],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location: [c_int; 2],
    flags: c_int,
}

pub unsafe fn create(out: *mut Opaque, properties: *const Properties, call: impl Fn() -> Status) -> Status {
    let status = call();
    if status == SUCCESS && mode::serves() {
        // SAFETY: the driver has written the one, and read the other.
        let (source, &Properties { kind, handle_types, location: [place, device], max_size, rest, .. }) =
            unsafe { (Source::MemoryPool(*out), &*properties) };
        let accounts = &mut state::lock().accounts;
        accounts.close(source);
        let account = accounts.get_or_open(source);
        // Ordinary memory on a GPU: not managed, exportable, or for any special use.
        if (kind, handle_types, place, rest) == (1, 0, ON_DEVICE, [0; 56]) {
            account.serve_on(device, max_size.checked_next_multiple_of(STEP).filter(|&most| most > 0));
        }
    }
    status
}

/// The trim comes first, as another thread may get the handle as soon as it is destroyed.
pub fn destroy(pool: Opaque, call: impl Fn() -> Status) -> Status {
    if !mode::serves() {
        return call();
    }
    release(Source::MemoryPool(pool), 0);
    let closed = state::lock().accounts.close(Source::MemoryPool(pool));
    let status = make_current(call);
    if let Some(account) = closed.filter(|_| status != SUCCESS) {
        *state::lock().accounts.get_or_open(Source::MemoryPool(pool)) = account;
    }
    status
}

pub fn make_current(call: impl Fn() -> Status) -> Status {
    let status = call();
    state::lock().routes.forget_current_pools();
    status
}

/// The memory pool that a call on `device` uses, when it names `pool` or none. It opens the account of a default one.
///
/// # Safety
/// `pool` is alive.
pub unsafe fn resolve(pool: Option<Opaque>, device: Ordinal) -> Option<Opaque> {
    let known = pool.or_else(|| state::lock().routes.current_pool(device));
    // SAFETY: they take a number.
    let handle = known.or_else(|| unsafe { fetch!(cuDeviceGetMemPool(_, device => Ordinal) -> Opaque) }.ok())?;
    let source = Source::MemoryPool(handle);
    let is_served = state::lock().accounts.get(source).is_some_and(|account| account.device().is_some());
    // SAFETY: as above.
    if !is_served && unsafe { fetch!(cuDeviceGetDefaultMemPool(_, device => Ordinal) -> Opaque) } == Ok(handle) {
        state::lock().accounts.get_or_open(source).serve_on(device, None);
        share(source).then_some(())?;
    }
    if known.is_none() {
        state::lock().routes.set_current_pool(device, handle);
    }
    Some(handle)
}

pub unsafe fn set_access(pool: Opaque, access: *const Access, count: usize, call: impl Fn() -> Status) -> Status {
    let status = call();
    if status != SUCCESS || !mode::serves() || count == 0 {
        return status;
    }
    // SAFETY: the driver has read that many.
    let granted = unsafe { std::slice::from_raw_parts(access, count) }.iter().filter(|one| one.flags != 0);
    for &Access { location: [_, peer], .. } in granted.filter(|one| one.location[0] == ON_DEVICE) {
        state::lock().accounts.get_or_open(Source::MemoryPool(pool)).add_peer(peer);
    }
    if share(Source::MemoryPool(pool)) { SUCCESS } else { UNKNOWN }
}

/// Gives the account's peers access to the pool that serves it, if one does, and says whether nothing failed.
fn share(source: Source) -> bool {
    let served =
        state::lock().accounts.get(source).and_then(|account| Some((account.device()?, account.peers().to_vec())));
    served.is_none_or(|(device, peers)| peers.into_iter().all(|peer| pool::share(device, peer)))
}

pub unsafe fn set_attribute(pool: Opaque, attribute: c_int, value: *const u64, call: impl Fn() -> Status) -> Status {
    let (status, source) = (call(), Source::MemoryPool(pool));
    if status == SUCCESS && mode::serves() {
        state::lock().accounts.get_or_open(source);
        // SAFETY: the driver has read a value of the attribute's type there.
        with_account(source, |account, stats| unsafe {
            match attribute {
                ALLOW_INTERNAL_DEPENDENCIES => account.allow_waits(value.cast::<c_int>().read_unaligned() != 0),
                RELEASE_THRESHOLD => {
                    account.set_threshold(value.read_unaligned());
                    HAS_THRESHOLDS.fetch_or(value.read_unaligned() != u64::MAX, Relaxed);
                }
                RESERVED_HIGH => account.reset_reserved_high(stats),
                USED_HIGH => account.reset_used_high(),
                _ => {}
            }
        });
    }
    status
}

pub unsafe fn get_attribute(pool: Opaque, attribute: c_int, value: *mut u64, call: impl Fn() -> Status) -> Status {
    let (status, source) = (call(), Source::MemoryPool(pool));
    if status == SUCCESS && mode::serves() {
        let ours = match attribute {
            RESERVED => with_account(source, Account::reserved),
            RESERVED_HIGH => with_account(source, Account::reserved_high),
            USED => state::lock().accounts.get(source).map(|account| account.used()),
            USED_HIGH => state::lock().accounts.get(source).map(|account| account.used_high()),
            _ => None,
        };
        // SAFETY: the driver has written 64 bits there for each of those.
        ours.into_iter().for_each(|ours| unsafe { value.write_unaligned(value.read_unaligned() + ours) });
    }
    status
}

pub fn trim(pool: Opaque, keep: u64, call: impl Fn() -> Status) -> Status {
    let status = call();
    if status == SUCCESS && mode::serves() {
        release(Source::MemoryPool(pool), keep);
    }
    status
}

/// A threshold that the program has set takes effect here, as the driver's does. Otherwise memory goes when it is idle.
#[inline(always)]
pub fn synchronize(call: impl Fn() -> Status) -> Status {
    let status = call();
    if HAS_THRESHOLDS.load(Relaxed) && status == SUCCESS && !captures::any_is_open() {
        apply_thresholds();
    }
    status
}

fn apply_thresholds() {
    let exceeded = |(source, account): (Source, &mut Account)| Some((source, account.exceeded_threshold()?));
    let all: Vec<_> = state::lock().accounts.all().filter_map(exceeded).collect();
    all.into_iter().for_each(|(source, threshold)| release(source, threshold));
}

/// As the driver does, it leaves what queued work may still use.
fn release(source: Source, keep: u64) {
    let found =
        with_account(source, |account, stats| (account.device(), account.excess_over(keep, stats), stats.held_bytes));
    let Some((Some(device), excess, held)) = found else { return };
    let gpu = state::lock().routes.of_device(device).filter(|_| excess > 0).cloned();
    let trimmed = gpu.map(|gpu| gpu.pool().trim(held.saturating_sub(excess), false)).unwrap_or_default();
    if let Some(account) = state::lock().accounts.get(source) {
        account.note_trim(keep, &trimmed);
    }
}

/// Also gives `work` the statistics of the pool that serves the account, or zeros.
fn with_account<T>(source: Source, work: impl FnOnce(&mut Account, &ebbpool_stats) -> T) -> Option<T> {
    let device = state::lock().accounts.get(source)?.device();
    let gpu = device.and_then(|device| state::lock().routes.of_device(device).cloned());
    let stats = gpu.map(|gpu| gpu.pool().stats()).unwrap_or_default();
    state::lock().accounts.get(source).map(|account| work(account, &stats))
}
