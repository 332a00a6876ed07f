//! The host backend: operating-system pages, from one sparse memory file.
//!
//! A handle is a stretch of the file, so it can be mapped twice and given back like the real thing.
//! A page takes memory only once it is touched. Work runs as it is submitted, so every event has passed.

mod imports;
mod mappings;
mod plain;

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use imports::Imports;

use super::system::{self, check};
use super::{Await, Driver, Event, ExportedHandle, Handle, Memory, Peer, RawStream, StreamId, Work};
use crate::base::descriptor::Descriptor;
use crate::base::{Error, Mutex, Range, Result, locked, thread_number};

pub(crate) const PAGE: u64 = 2 << 20;

/// Untouched pages cost nothing, so a small machine can stand in for a device of this size.
const LEAST_CAPACITY: u64 = 256 << 30;

pub(crate) struct Host {
    file: OwnedFd,
    ram: u64,
    usage: Mutex<Usage>,
    imports: Mutex<Imports>,
    streams: AtomicUsize,
}

#[derive(Default)]
struct Usage {
    /// Offsets are never reused: at a gigabyte a second, they last for centuries.
    file_len: u64,
    held: u64,
    /// The part of `held` that each of the driver's pools has.
    pools: BTreeMap<usize, u64>,
}

impl Host {
    pub fn open() -> Result<Self> {
        mappings::make_private_in_children()?;
        // SAFETY: the name is a C string.
        let fd = check("memfd_create", unsafe { libc::memfd_create(c"ebbpool".as_ptr(), libc::MFD_CLOEXEC) })?;
        // SAFETY: the descriptor is new and ours.
        let (file, ram) = (unsafe { OwnedFd::from_raw_fd(fd) }, system::ram());
        let (usage, imports) = Default::default();
        Ok(Self { file, ram, usage, imports, streams: AtomicUsize::new(RawStream::PER_THREAD + 1) })
    }

    pub fn capacity(&self) -> u64 {
        self.ram.max(LEAST_CAPACITY)
    }
}

impl Driver for Host {
    fn memory(&self) -> Result<Memory> {
        Ok(Memory { free_bytes: self.capacity() - locked(&self.usage).held, total_bytes: self.ram })
    }

    fn has_pages(&self) -> bool {
        true
    }

    fn as_peer(&self) -> Peer {
        Peer(0)
    }

    fn is_reachable_from(&self, _: Peer) -> Result<bool> {
        Ok(true)
    }

    fn enable_peer(&self, _: Peer) -> Result<()> {
        Ok(())
    }

    fn reserve(&self, len: u64) -> Result<Range> {
        let padded = mappings::reserve(len + PAGE)?;
        let range = Range::new(padded.at.next_multiple_of(PAGE), len);
        for padding in [Range { end: range.at, ..padded }, Range { at: range.end, ..padded }] {
            // SAFETY: the padding was reserved just now. If this fails, it only stays reserved.
            let _ = unsafe { mappings::unreserve(padding) };
        }
        Ok(range)
    }

    unsafe fn unreserve(&self, range: Range) -> Result<()> {
        // SAFETY: the caller reserved the range, and is done with it.
        unsafe { mappings::unreserve(range) }
    }

    fn create(&self, len: u64, _: bool) -> Result<Handle> {
        let mut usage = locked(&self.usage);
        if len > self.capacity() - usage.held {
            return Err(Error::device_full("ftruncate", libc::ENOMEM));
        }
        let id = usage.file_len;
        // SAFETY: the descriptor is open, and the file only grows.
        check("ftruncate", unsafe { libc::ftruncate(self.file.as_raw_fd(), (id + len) as _) })?;
        usage.file_len += len;
        usage.held += len;
        Ok(Handle { id, len })
    }

    fn create_on_host(&self, len: u64) -> Result<Handle> {
        self.create(len, false)
    }

    unsafe fn release(&self, handle: &Handle) -> Result<()> {
        if locked(&self.imports).remove(handle.id) {
            return Ok(());
        }
        let punch = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: the descriptor is open, and nothing maps this part of the file.
        check("fallocate", unsafe { libc::fallocate(self.file.as_raw_fd(), punch, handle.id as _, handle.len as _) })?;
        locked(&self.usage).held -= handle.len;
        Ok(())
    }

    unsafe fn map(&self, at: u64, handle: &Handle) -> Result<()> {
        let (file, offset) = locked(&self.imports).place_of(handle.id).unwrap_or((self.file.as_raw_fd(), handle.id));
        // SAFETY: the caller reserved these addresses. Our file is never closed, and another only after its handles.
        unsafe { mappings::map(Range::new(at, handle.len), file, offset) }
    }

    fn grant(&self, _: Range, _: &[Peer]) -> Result<()> {
        Ok(())
    }

    unsafe fn unmap(&self, range: Range) -> Result<()> {
        // SAFETY: the caller mapped these addresses and is done with them. They stay reserved.
        unsafe { mappings::unmap(range) }
    }

    fn can_export(&self) -> Result<bool> {
        Ok(true)
    }

    fn export(&self, handle: &Handle) -> Result<ExportedHandle> {
        // SAFETY: it gives a new descriptor.
        let file = unsafe { Descriptor::open(|| libc::fcntl(self.file.as_raw_fd(), libc::F_DUPFD_CLOEXEC, 0)) }
            .map_err(|error| Error::system("fcntl", error.raw_os_error().unwrap_or(0)))?;
        Ok(ExportedHandle { file, offset: handle.id, len: handle.len })
    }

    fn import(&self, exported: ExportedHandle) -> Result<Handle> {
        let len = exported.len;
        locked(&self.imports).add(exported).map(|id| Handle { id, len })
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream(self.streams.fetch_add(1, Relaxed)))
    }

    unsafe fn destroy_stream(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn identify(&self, stream: RawStream) -> Result<StreamId> {
        Ok(StreamId(match stream.0 {
            RawStream::PER_THREAD => !thread_number(),
            value => value.max(1) as u64,
        }))
    }

    fn is_idle(&self, _: RawStream) -> Result<bool> {
        Ok(true)
    }

    fn create_event(&self) -> Result<Event> {
        Ok(Event(0))
    }

    fn destroy_event(&self, _: Event) -> Result<()> {
        Ok(())
    }

    fn record(&self, _: &Event, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn record_device(&self, _: &Event) -> Result<()> {
        Ok(())
    }

    fn has_passed(&self, _: &Event) -> Result<bool> {
        Ok(true)
    }

    fn wait(&self, _: RawStream, _: &Event) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self, _: Await<'_>) -> Result<()> {
        Ok(())
    }

    unsafe fn submit(&self, work: Work<'_>, _: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for the device addresses, which are plain memory here.
        unsafe {
            match work {
                Work::Fill { to, byte } => std::ptr::write_bytes(to.at as *mut u8, byte, to.len() as usize),
                Work::Write { to, from } => std::ptr::copy(from.as_ptr(), to as *mut u8, from.len()),
                Work::Read { to, from } => std::ptr::copy(from as *const u8, to.as_mut_ptr(), to.len()),
                Work::Copy { to, from } => std::ptr::copy(from.at as *const u8, to as *mut u8, from.len() as usize),
            }
        }
        Ok(())
    }
}
