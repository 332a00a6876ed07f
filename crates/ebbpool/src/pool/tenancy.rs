//! Streams moving into arenas and out of them.

use std::sync::{Arc, Weak};

use crate::backend::{CaptureId, RawStream, thread_number};
use crate::error::{Error, Result};
use crate::lock::{BiasedGuard, locked};
use crate::order::{Source, Tenant, Timeline};
use crate::range::Range;
use crate::stream::{Fencing, Landlord, Reuse, Stream};

use super::Shared;
use super::arena::{Arena, Identity, Tenancy};
use super::central::Central;
use super::ration::Takings;
use super::request::Class;

/// What a stream is doing.
pub(super) enum State {
    Running(Identity),
    Capturing(CaptureId),
}

impl Shared {
    /// As `identify`, for a call that can serve a capture.
    #[inline(always)]
    pub(super) fn inspect(&self, stream: &Stream) -> Result<State> {
        stream.check_device(&self.meter.device)?;
        if stream.lifetime().is_some() {
            return self.inspect_known(stream);
        }
        match self.meter.fence_call().identify(stream.driver_stream()) {
            Ok(id) => Ok(State::Running(Identity::Raw(stream.owner.client.qualify(id)))),
            Err(error) => self.capture_behind(error, stream.driver_stream()),
        }
    }

    fn inspect_known(&self, stream: &Stream) -> Result<State> {
        if !self.meter.device.captures().is_announced() {
            return self.identify(stream).map(State::Running);
        }
        let running = State::Running(Identity::Known(stream.key));
        Ok(self.announced_capture_of(stream.driver_stream())?.map_or(running, State::Capturing))
    }

    /// The capture that kept a raw stream from being identified, if that is what did.
    #[cold]
    fn capture_behind(&self, error: Error, stream: RawStream) -> Result<State> {
        match error {
            Error::Unavailable(_) => self.meter.fence_call().capture_of(stream)?.map(State::Capturing).ok_or(error),
            _ => Err(error),
        }
    }

    /// The capture that `stream` is in, for a call that needs to know no more of it.
    pub(super) fn capture_of(&self, stream: &Stream) -> Result<Option<CaptureId>> {
        stream.check_device(&self.meter.device)?;
        let raw = stream.driver_stream();
        if stream.is_lasting() { self.announced_capture_of(raw) } else { self.meter.fence_call().capture_of(raw) }
    }

    /// The capture that an attached stream is in. It can be in none without an announcement.
    pub(super) fn announced_capture_of(&self, stream: RawStream) -> Result<Option<CaptureId>> {
        if self.meter.device.captures().is_announced() { self.meter.fence_call().capture_of(stream) } else { Ok(None) }
    }

    /// Which stream this is now. Only a raw one needs a driver call.
    pub(super) fn identify(&self, stream: &Stream) -> Result<Identity> {
        stream.check_device(&self.meter.device)?;
        match stream.lifetime() {
            Some(_) => stream.refuse_capture().map(|()| Identity::Known(stream.key)),
            None => {
                let id = self.meter.fence_call().identify(stream.driver_stream())?;
                Ok(Identity::Raw(stream.owner.client.qualify(id)))
            }
        }
    }

    /// The stream's arena, if it has one.
    #[inline(always)]
    pub(super) fn find(&self, stream: &Stream, identity: Identity) -> Option<BiasedGuard<'_, Arena>> {
        let slot = match identity {
            Identity::Known(_) => stream.slot,
            Identity::Raw(id) => self.raw.slot_of(id)?,
        };
        Some(self.arenas.get(slot)?.lock()).filter(|arena| arena.serves(identity))
    }

    /// The stream's arena, given to it now if need be.
    pub(super) fn admit(
        self: &Arc<Self>,
        central: &mut Central,
        stream: &Stream,
        identity: Identity,
    ) -> Result<BiasedGuard<'_, Arena>> {
        if let Some(arena) = self.find(stream, identity) {
            return Ok(arena);
        }
        let slot = match identity {
            Identity::Known(_) => stream.slot,
            Identity::Raw(id) => self.slot_for_raw(central, id)?,
        };
        let fencing = stream.lifetime().map(|known| {
            known.add_landlord(Arc::downgrade(self) as Weak<dyn Landlord>);
            known.fencing
        });
        let (owner, device) = (stream.owner, &self.meter.device);
        let source = match owner.reuse {
            Reuse::AfterDevice => Source::Idle,
            _ if owner.is_client() => Source::AllStreams,
            _ if fencing == Some(Fencing::Lazy) => Source::Stream(stream.driver_stream()),
            _ => Source::Marks,
        };
        central.tenants += 1;
        central.occupied.insert(slot);
        let mut arena = self.arenas.get_or_make(slot, || Arena::new(self.issuer)).lock();
        arena.tenant = Tenant::new(slot, central.tenants).of(owner.client);
        arena.tenancy = Some(Tenancy {
            identity,
            stream: stream.is_lasting().then(|| stream.driver_stream()),
            timeline: Timeline::new(arena.tenant, source, central.events.clone()),
            fences_every_free: fencing == Some(Fencing::EveryFree),
            reuse: owner.reuse,
            is_watched: device.captures().are_watched() && device.driver().can_record_device(),
            takings: Takings::default(),
            thread: thread_number(),
        });
        arena.set_keys(if matches!(source, Source::Marks) { Stream::NO_KEY } else { stream.key }, central.ebb.shedding);
        arena.pause(central.events.is_paused());
        arena.pressure_mark = if central.reclaim.watching { i64::MIN } else { i64::MAX };
        arena.set_quota(central.first_quota(owner.client));
        Ok(arena)
    }

    /// Ends the tenancy in `slot`. Its free memory goes behind a last fence, and its live blocks stay.
    pub(super) fn evict(&self, central: &mut Central, slot: usize) {
        // A raw stream may be in use meanwhile. Once nothing is deferred, keep it out to the end.
        let mut arena = loop {
            central.take_deferred(&self.arenas, slot);
            if let Some(arena) = Some(self.arenas.lock(slot)).filter(|arena| arena.deferred.is_empty()) {
                break arena;
            }
        };
        central.collect(&mut arena, &Class::ALL, 0, Range::ALL);
        arena.former.retain(|fence| !fence.poll());
        if let Some(fence) = arena.fence() {
            arena.heap.views.wait_for(&fence);
            // A client's block gets a new fence at its free.
            arena.former.extend((!fence.tenant().hands_over()).then_some(fence));
        }
        if let Some(account) = central.find_account(arena.tenant.client()) {
            account.departed.add(&arena.tally);
        }
        arena.set_keys(Stream::NO_KEY, false);
        (arena.tenant, arena.tenancy, arena.looks_left) = (Tenant::NONE, None, 0);
        central.retire_views(&mut arena, 0);
        central.departed.add(&std::mem::take(&mut arena.tally));
        central.occupied.remove(&slot);
    }
}

impl Landlord for Shared {
    fn vacate(&self, slot: usize) {
        let mut central = locked(&self.central);
        if central.occupied.contains(&slot) {
            self.evict(&mut central, slot);
        }
    }
}

/// Closes the pool while streams can still reach it, so that one that ends meanwhile waits its turn.
pub(super) struct Owner(pub Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        if self.0.process.is_current() {
            let shared = self.0.clone();
            self.0.meter.device.captures().when_over(Box::new(move || shared.close()));
        } else {
            std::mem::forget(self.0.clone());
        }
    }
}

impl Shared {
    /// Waits for the work that may still use the pool's memory, and says whether it could then give it all back.
    fn close(&self) -> bool {
        self.alarm.get().inspect(|alarm| alarm.stop());
        let mut central = self.turn();
        while let Some(&slot) = central.occupied.first() {
            self.evict(&mut central, slot);
        }
        // A live block may be in use on any stream.
        let idle = central.departed.live == 0 && {
            self.arenas.all().for_each(|arena| central.retire_views(&mut arena.lock(), 0));
            let fences = central.outstanding();
            central.wait_unless_capturing(&fences).unwrap_or(false)
        };
        // No later call can try again. If both tries fail, memory that may be in use is left to the end of the process.
        (idle || central.unlocked(|| (0..2).any(|_| self.meter.synchronize_device().is_ok()))) && {
            // SAFETY: the work is over, and no block may be used once its pool is gone.
            unsafe { central.pages.clear() };
            central.return_all_chunks()
        }
    }
}
