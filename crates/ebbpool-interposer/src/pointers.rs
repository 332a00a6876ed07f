//! Questions about an address. The driver would answer for a whole handle or reservation, and programs mean the block.

use std::ffi::{c_int, c_uint, c_void};
use std::hash::{Hash, Hasher};
use std::ops::Range;

use rustc_hash::FxHasher;

use crate::accounts::Source;
use crate::blocks::Block;
use crate::driver::{INVALID_VALUE, NOT_SUPPORTED, Ordinal, SUCCESS, Status, check, fetch, real, status_of};
use crate::pool::Pool;
use crate::{contexts, mode, state};

const CONTEXT: c_int = 1;
const SYNC_MEMOPS: c_int = 6;
const BUFFER_ID: c_int = 7;
const IS_LEGACY_IPC_CAPABLE: c_int = 10;
const RANGE_START: c_int = 11;
const RANGE_SIZE: c_int = 12;
const ALLOWED_HANDLE_TYPES: c_int = 14;
const MEMORY_POOL: c_int = 17;

/// Keeps our buffer ids apart from the driver's, which count up from 1.
const OUR_ID: u64 = 1 << 62;

fn served(address: u64) -> Option<(Range<u64>, Block)> {
    mode::serves().then(|| state::lock().blocks.find(address))?
}

fn served_plain(address: u64) -> Option<Block> {
    mode::serves_plain()
        .then(|| served(address))?
        .map(|(_, block)| block)
        .filter(|block| matches!(block.source, Source::Plain(_)))
}

/// The block of a default pool that has the byte at `address`, whether it was served here or through a library's hook.
pub fn block_at(address: u64) -> Option<(Range<u64>, Ordinal)> {
    let in_pool = |device| Some((Pool::find(device)?.find_block(address)?, device));
    let hooked = || mode::serves().then(|| contexts::devices().find_map(in_pool))?;
    served(address).map(|(range, block)| (range, block.gpu.device())).or_else(hooked)
}

fn range_at(address: u64) -> Option<Range<u64>> {
    let imported = || {
        let imports = &state::lock().imports;
        let (&start, opened) = imports.range(..=address).next_back()?;
        opened.iter().map(|&(end, _)| start..end).find(|range| range.contains(&address))
    };
    imported().or_else(|| block_at(address).map(|(range, _)| range))
}

pub unsafe fn address_range(start: *mut u64, size: *mut u64, address: u64, call: impl Fn() -> Status) -> Status {
    let status = call();
    if let Some(range) = (status == SUCCESS).then(|| range_at(address)).flatten() {
        for (out, value) in [(start, range.start), (size, range.end - range.start)] {
            if !out.is_null() {
                // SAFETY: the driver has written it.
                unsafe { out.write(value) };
            }
        }
    }
    status
}

pub unsafe fn attribute(data: *mut c_void, attribute: c_int, address: u64, call: impl Fn() -> Status) -> Status {
    // SAFETY: the driver has written a value of the attribute's type there.
    status_of(check(call()).map(|()| unsafe { correct(data, attribute, address) }))
}

pub unsafe fn attributes(
    count: c_uint,
    names: *const c_int,
    data: *const *mut c_void,
    address: u64,
    call: impl Fn() -> Status,
) -> Status {
    // SAFETY: the driver has read that many of each, and written the values.
    let correct_all =
        |()| (0..count as usize).for_each(|index| unsafe { correct(*data.add(index), *names.add(index), address) });
    status_of(check(call()).map(correct_all))
}

/// # Safety
/// `data` is null, or has the driver's answer.
unsafe fn correct(data: *mut c_void, attribute: c_int, address: u64) {
    if data.is_null() {
        return;
    }
    // SAFETY: the caller's contract. Each is written with the size that the driver gives it.
    unsafe {
        let value = match attribute {
            CONTEXT => served_plain(address).map(|block| block.gpu.context() as u64),
            BUFFER_ID => {
                let serial = served(address).map(|(_, block)| block.serial);
                serial.or_else(|| range_at(address).map(id_of_pages)).map(|id| id | OUR_ID)
            }
            RANGE_START => range_at(address).map(|range| range.start),
            RANGE_SIZE => range_at(address).map(|range| range.end - range.start),
            MEMORY_POOL => served(address).and_then(|(_, block)| match block.source {
                Source::MemoryPool(pool) => Some(pool as u64),
                Source::Plain(_) => None,
            }),
            IS_LEGACY_IPC_CAPABLE if served_plain(address).is_some() => {
                return data.cast::<c_uint>().write_unaligned(1);
            }
            ALLOWED_HANDLE_TYPES => range_at(address).map(|_| 0),
            _ => None,
        };
        value.into_iter().for_each(|value| data.cast::<u64>().write_unaligned(value));
    }
}

/// For a hook's block, which has no serial number. It changes when other memory is mapped under any part of it.
fn id_of_pages(block: Range<u64>) -> u64 {
    let (mut hasher, mut at) = (FxHasher::default(), block.start);
    block.hash(&mut hasher);
    while at < block.end {
        let mut size = 0;
        // SAFETY: the pointer is to a local.
        unsafe {
            fetch!(cuPointerGetAttribute(_, BUFFER_ID => c_int, at => u64) -> u64).hash(&mut hasher);
            let start = fetch!(cuMemGetAddressRange_v2(_, &mut size => *mut u64, at => u64) -> u64);
            at = start.map_or(block.end, |start| start + size);
        }
    }
    hasher.finish()
}

/// RDMA libraries ask for synchronous copies of a block. For pages, only the whole context can have that.
pub fn set_attribute(attribute: c_int, address: u64, call: impl Fn() -> Status) -> Status {
    const CONTEXT_SYNC_MEMOPS: c_uint = 0x80;
    let status = call();
    let block = (status == NOT_SUPPORTED && attribute == SYNC_MEMOPS).then(|| served(address)).flatten();
    // SAFETY: the context is primary.
    block.map_or(status, |(_, block)| unsafe {
        status_of(contexts::inside(block.gpu.context(), || {
            let flags = fetch!(cuCtxGetFlags(_) -> c_uint)?;
            check(real!(cuCtxSetFlags(flags | CONTEXT_SYNC_MEMOPS => c_uint)))
        }))
    })
}

/// A caller would take the handle for all of the block, as `address_range` has told it. The driver's own blocks have none.
pub fn retain_handle(address: u64, call: impl Fn() -> Status) -> Status {
    if range_at(address).is_some() { INVALID_VALUE } else { call() }
}
