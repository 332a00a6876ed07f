//! A pool's clients, by number.

use std::ffi::{CStr, CString};
use std::sync::{Mutex, OnceLock};

use ebbpool::internal::{Client, Reuse};
use ebbpool::{Pool, Stream};

use crate::runtime::lock::locked;
use crate::runtime::status::{EBBPOOL_UNAVAILABLE, Failure, Result};
use crate::runtime::streams::{StreamTable, ebbpool_stream};

const MAX_CLIENTS: usize = 64;

/// An entry never changes or goes, so finding one takes no lock.
pub struct ClientTable {
    entries: [OnceLock<Box<ClientEntry>>; MAX_CLIENTS],
    opening: Mutex<()>,
}

impl ClientTable {
    pub fn new() -> Self {
        Self { entries: [const { OnceLock::new() }; MAX_CLIENTS], opening: Mutex::default() }
    }

    #[inline(always)]
    pub fn get(&self, client: u32) -> Result<&ClientEntry> {
        let entry = self.entries.get(client as usize).and_then(OnceLock::get);
        entry.map(Box::as_ref).ok_or_else(|| unknown(client))
    }

    /// The number of the client of this `name`, which is made on first use.
    pub fn open(&self, pool: &Pool, name: &CStr, reuse: Reuse) -> Result<u32> {
        let find = || self.entries.iter().map_while(OnceLock::get).position(|entry| *entry.name == *name);
        let _opening = find().is_none().then(|| locked(&self.opening));
        if let Some(index) = find() {
            return Ok(index as u32);
        }
        let full = || Failure::new(EBBPOOL_UNAVAILABLE, format!("the pool has {MAX_CLIENTS} clients: reuse a name"));
        let index = self.entries.iter().position(|cell| cell.get().is_none()).ok_or_else(full)?;
        let core = pool.client(reuse)?;
        // SAFETY: the legacy default stream is never destroyed.
        let streams = StreamTable::with_default(unsafe { core.attach(0) }?);
        self.entries[index].get_or_init(|| Box::new(ClientEntry { name: name.into(), core, streams }));
        Ok(index as u32)
    }
}

#[cold]
fn unknown(client: u32) -> Failure {
    Failure::invalid(format!("this pool has no client {client}"))
}

pub struct ClientEntry {
    name: CString,
    core: Client,
    /// None is ever released.
    streams: StreamTable,
}

impl ClientEntry {
    pub fn name(&self) -> &CStr {
        &self.name
    }

    #[inline(always)]
    pub fn core(&self) -> &Client {
        &self.core
    }

    #[inline(always)]
    pub fn streams(&self) -> &StreamTable {
        &self.streams
    }

    /// # Safety
    /// `stream` outlives the pool.
    pub unsafe fn attach(&self, stream: ebbpool_stream) -> Result<()> {
        // SAFETY: the caller's contract.
        self.streams.attach(stream as usize, || unsafe { self.core.attach(stream as usize) })
    }

    /// # Safety
    /// `stream` is alive while the result is used.
    pub unsafe fn stream(&self, stream: ebbpool_stream) -> Result<Stream> {
        // SAFETY: the caller's contract.
        Ok(self.streams.attached(stream as usize).map_or_else(|| unsafe { self.core.raw(stream as usize) }, Ok)?)
    }
}
