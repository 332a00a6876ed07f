//! What this process has exported, and what keeps each piece of memory alive.
//!
//! Memory is *in use* while there is a [`Lease`] on it: one for each export that nobody has imported yet, and one for each
//! import that is open. After that its handles work for as long as its owner lives, but do not keep it alive.

use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use super::handle::random;
use crate::base::{Error, Range, Result};
use crate::driver::{Device, Event, ExportedHandle};
use crate::stream::Stream;

/// What keeps some memory live. Its drop may block, and may run foreign code.
pub(crate) type Owner = Arc<dyn Send + Sync>;

/// Who knows the physical handles behind an address.
pub(crate) trait Pages: Send + Sync {
    /// The addresses of the whole handles that the live `range` is in. It fails if they cannot be exported.
    fn extent(&self, range: Range) -> Result<Range>;
    /// It has risen by the time that any address has another handle than before.
    fn epoch(&self) -> u64;
    /// The handle that is mapped at `address`, which is in such an extent.
    fn export(&self, address: u64) -> Result<ExportedHandle>;
}

/// Keeps exported memory live, and its handles whole.
#[derive(Clone)]
pub(super) struct Lease(Arc<Leased>);

struct Leased {
    _owner: Owner,
    pages: Weak<dyn Pages>,
    range: Range,
}

impl Lease {
    pub fn range(&self) -> Range {
        self.0.range
    }

    pub fn pages(&self) -> Result<Arc<dyn Pages>> {
        self.0.pages.upgrade().ok_or_else(stale)
    }
}

/// The work that was queued on a stream before an export.
pub(super) struct EarlierWork {
    device: Device,
    event: Option<Event>,
}

impl EarlierWork {
    pub fn on(stream: &Stream) -> Result<Self> {
        let (device, raw) = (stream.device().clone(), stream.driver_stream());
        if device.driver().capture_of(raw)?.is_some() {
            return Err(Error::capturing());
        }
        let work = Self { event: Some(device.driver().create_event()?), device };
        work.event.iter().try_for_each(|event| work.device.driver().record(event, raw)).map(|()| work)
    }

    fn is_over(&self) -> Result<bool> {
        self.event.as_ref().map_or(Ok(true), |event| self.device.driver().has_passed(event))
    }
}

impl Drop for EarlierWork {
    fn drop(&mut self) {
        // If the driver will not take it back, there is nobody left to tell.
        let _ = self.event.take().map(|event| self.device.driver().destroy_event(event));
    }
}

/// One range of one owner, however often it has been exported.
struct Memory {
    owner: Weak<dyn Send + Sync>,
    pages: Weak<dyn Pages>,
    range: Range,
    leased: Weak<Leased>,
    /// By serial number, the exports that nobody has imported yet.
    unopened: HashMap<u64, Lease>,
    /// Likewise those whose work has not been seen to end, oldest first.
    unfinished: VecDeque<(u64, EarlierWork)>,
}

impl Memory {
    fn lease(&mut self) -> Option<Lease> {
        let new =
            || Some(Arc::new(Leased { _owner: self.owner.upgrade()?, pages: self.pages.clone(), range: self.range }));
        let leased = self.leased.upgrade().or_else(new)?;
        self.leased = Arc::downgrade(&leased);
        Some(Lease(leased))
    }
}

/// No method drops the last lease, so none runs an owner's destructor.
#[derive(Default)]
pub(super) struct Exports {
    by_id: HashMap<u64, Memory>,
    /// The ids by the owner's own address, which a `Memory` keeps from being used again, and by range.
    ids: HashMap<(usize, Range), u64>,
    serial: u64,
    /// At this many entries, those of dead owners are removed.
    sweep_at: usize,
}

impl Exports {
    /// Returns the id and the serial number of the new export.
    pub fn add(&mut self, owner: &Owner, pages: Weak<dyn Pages>, range: Range, work: EarlierWork) -> (u64, u64) {
        self.sweep();
        let id = match self.ids.entry((Arc::as_ptr(owner).addr(), range)) {
            Occupied(known) => *known.get(),
            Vacant(new) => *new.insert(random()),
        };
        let memory = self.by_id.entry(id).or_insert_with(|| {
            let (leased, unopened, unfinished) = Default::default();
            Memory { owner: Arc::downgrade(owner), pages, range, leased, unopened, unfinished }
        });
        while memory.unfinished.front().is_some_and(|(_, work)| work.is_over().unwrap_or(false)) {
            memory.unfinished.pop_front();
        }
        self.serial += 1;
        memory.unfinished.push_back((self.serial, work));
        let lease = memory.lease().map(|lease| (self.serial, lease));
        memory.unopened.extend(lease);
        (id, self.serial)
    }

    /// The lease of an export that nobody has imported.
    pub fn take_unopened(&mut self, id: u64, serial: u64) -> Option<Lease> {
        self.by_id.get_mut(&id)?.unopened.remove(&serial)
    }

    /// A lease for an importer. The export keeps its own, as the import may yet fail.
    pub fn open(&mut self, id: u64) -> Result<Lease> {
        self.by_id.get_mut(&id).and_then(Memory::lease).ok_or_else(stale)
    }

    pub fn is_ready(&mut self, id: u64, serial: u64) -> Result<bool> {
        let unfinished = &mut self.by_id.get_mut(&id).ok_or_else(stale)?.unfinished;
        let Ok(index) = unfinished.binary_search_by_key(&serial, |&(serial, _)| serial) else { return Ok(true) };
        unfinished[index].1.is_over().inspect(|&is_over| drop(is_over.then(|| unfinished.remove(index))))
    }

    pub fn ranges_in_use(&self) -> Vec<Range> {
        self.by_id.values().filter(|memory| memory.leased.strong_count() > 0).map(|memory| memory.range).collect()
    }

    fn sweep(&mut self) {
        if self.by_id.len() >= self.sweep_at {
            self.by_id.retain(|_, memory| memory.owner.strong_count() > 0);
            self.ids.retain(|_, id| self.by_id.contains_key(id));
            self.sweep_at = 2 * self.by_id.len() + 16;
        }
    }
}

pub(super) fn stale() -> Error {
    Error::InvalidArgument(
        "the IPC handle is stale: its memory has been freed. An export keeps the memory for its first import only, so \
         export it once for each, or keep it until all have been made"
            .into(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    struct NoPages;

    impl Pages for NoPages {
        fn extent(&self, range: Range) -> Result<Range> {
            Ok(range)
        }

        fn epoch(&self) -> u64 {
            0
        }

        fn export(&self, _: u64) -> Result<ExportedHandle> {
            Err(stale())
        }
    }

    #[test]
    fn the_table_stays_small_whether_owners_last_or_not() {
        let (mut exports, stream) = (Exports::default(), Stream::new(&Device::host().unwrap()).unwrap());
        let lasting: Owner = Arc::new(0);
        for _ in 0..1000 {
            for owner in [&lasting, &(Arc::new(1) as Owner)] {
                let work = EarlierWork::on(&stream).unwrap();
                let (id, serial) = exports.add(owner, Weak::<NoPages>::new(), Range::new(0, 1), work);
                drop((exports.open(id).unwrap(), exports.take_unopened(id, serial)));
            }
        }
        assert!(exports.by_id.len() < 32 && exports.ids.len() == exports.by_id.len());
        assert!(exports.by_id.values().all(|memory| memory.unopened.is_empty() && memory.unfinished.len() <= 1));
        assert_eq!((exports.ranges_in_use(), Arc::strong_count(&lasting)), (Vec::new(), 1));
    }
}
