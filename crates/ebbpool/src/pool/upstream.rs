//! Taking chunks from an upstream and returning them. The upstream is foreign code, so no lock is held in it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::block::{Block, FreeError};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::order::{Fences, Tenant};
use crate::range::Range;
use crate::resource::{Resource, source};
use crate::stream::Stream;

use super::Shared;
use super::arena::Identity;
use super::request::{CLIENT_GRAIN, Class, Request};
use super::turn::Turn;
use super::unowned::Batch;

pub(super) struct Upstream {
    /// For chunks that no queued work uses. It has no work but waits for the upstream.
    pub stream: Stream,
    pub resource: Arc<dyn Resource>,
    /// Whether the pool made it, and so it is plain device memory.
    pub is_ours: bool,
}

impl Upstream {
    pub fn new(device: &Device, given: Option<Arc<dyn Resource>>) -> Result<Self> {
        let is_ours = given.is_none();
        let resource = match given {
            Some(resource) => resource,
            None => Arc::new(source::Cuda::new(device)?),
        };
        Ok(Self { stream: Stream::new(device)?, resource, is_ours })
    }
}

/// A panic must not leave others waiting for a transfer that never ends.
fn contain<T>(call: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|_| Error::Unavailable("the pool's upstream panicked".into()))
}

impl Shared {
    /// Takes a chunk of the first of `lens` that the upstream has, and lists it as free behind a fence on `stream`. An
    /// upstream knows nothing of clients, so their chunks come through the pool's own stream.
    pub(super) fn fetch(
        self: &Arc<Self>,
        turn: &mut Turn<'_>,
        lens: [u64; 2],
        Request { align, class, .. }: Request,
        stream: &Stream,
        identity: Identity,
    ) -> Result<Option<Range>> {
        if stream.owner.is_client() {
            return turn.fetch_idle(lens, align.max(CLIENT_GRAIN), class);
        }
        let Some(chunk) = turn.take_chunk(lens, align, class, Some(stream))? else { return Ok(None) };
        let admitted = self
            .admit(turn, stream, identity)
            .map(|mut arena| arena.tenancy.as_mut().map(|tenancy| tenancy.timeline.fence_now(stream.driver_stream())));
        let fence = admitted.as_ref().ok().and_then(Clone::clone);
        let fences = [fence.unwrap_or_else(|| turn.device_fence())].into_iter().collect();
        turn.unowned.add(Batch::of(fences, class, chunk));
        admitted.map(|_| Some(chunk))
    }
}

impl<'a> Turn<'a> {
    pub fn upstream(&self) -> &'a Upstream {
        self.shared.upstream.as_ref().expect("chunks come from an upstream")
    }

    /// Takes a chunk of the first of `lens` that the upstream has, waits for its last owner, and lists it as ready.
    pub fn fetch_idle(&mut self, lens: [u64; 2], align: u64, class: Class) -> Result<Option<Range>> {
        Ok(self.take_chunk(lens, align, class, None)?.inspect(|&chunk| self.unowned.ready.insert(class, chunk)))
    }

    /// With no `stream`, the chunk is idle.
    fn take_chunk(
        &mut self,
        [best, need]: [u64; 2],
        align: u64,
        class: Class,
        stream: Option<&Stream>,
    ) -> Result<Option<Range>> {
        let (meter, Upstream { resource, stream: own, .. }) = (&self.shared.meter, self.upstream());
        let ask = |len| {
            meter.memory_call();
            let block = match contain(|| resource.allocate_aligned(len, align, stream.unwrap_or(own)))? {
                Err(Error::OutOfMemory(_)) => return Ok(None),
                answer => answer?,
            };
            match stream.map_or_else(|| own.synchronize(), |_| Ok(())) {
                Ok(()) => Ok(Some(block)),
                Err(error) => contain(|| resource.free(block, own)).and(Err(error)),
            }
        };
        self.transfers.arriving += best;
        let answer = self.transfer(|| match ask(best)? {
            None if need < best => ask(need),
            answer => Ok(answer),
        });
        self.transfers.arriving -= best;
        Ok(answer?.map(|block| {
            let chunk = self.chunks.add(block, class);
            self.count_growth(class, chunk.len());
            self.transfers.completed += 1;
            chunk
        }))
    }

    /// Returns at least `bytes` of free chunks, if there are that many, behind waits on `stream`. Where those
    /// cannot be queued it only waits on the host, and is called again.
    pub fn make_room(&mut self, bytes: u64, stream: &Stream, tenant: Tenant) -> Result<()> {
        let arenas = self.arenas();
        let (mut chunks, mut found) = (self.free_units(arenas, 0), 0);
        chunks.sort_by_cached_key(|&chunk| self.unowned.age_of(chunk));
        chunks.retain(|chunk| {
            found += chunk.len();
            found - chunk.len() < bytes
        });
        self.disown(arenas, &chunks, 0);
        chunks.retain(|&chunk| self.unowned.has_all_of(chunk));
        let (stream, exempt) =
            if tenant.hands_over() { (&self.upstream().stream, Tenant::NONE) } else { (stream, tenant) };
        self.poll();
        let fences = self.unowned.fences_over(&chunks, exempt);
        if fences.iter().any(|fence| tenant.hands_over() || !fence.can_be_queued()) {
            let fences = self.unowned.each_fence_over(&chunks, exempt);
            return self.wait_unless_capturing(&fences).map(drop);
        }
        fences.iter().try_for_each(|fence| fence.order_before(stream.driver_stream()))?;
        self.return_chunks(&chunks, stream).map(drop)
    }

    /// Frees `chunks` upstream on `stream`, which is behind their fences, and returns the bytes that went. They are
    /// wholly unowned, and any that the upstream refuses are so again.
    pub fn return_chunks(&mut self, chunks: &[Range], stream: &Stream) -> Result<u64> {
        let fences = self.unowned.fences_over(chunks, Tenant::NONE);
        self.unowned.remove(chunks, drop);
        let (mut outcome, start) = (Ok(0), self.meter.device.captures().now());
        for (class, len, freed) in self.free_upstream(chunks, stream) {
            match freed {
                Ok(Err(refused)) => {
                    let (error, block) = refused.into_parts();
                    self.take_back(block, class, fences.clone());
                    // A capture may have been announced since the chunks were chosen.
                    if !self.meter.device.captures().explains(&error, start) {
                        outcome = Err(error);
                    }
                }
                // After a panic, the chunk is out of our hands too.
                gone => {
                    self.count_release(class, len);
                    outcome = outcome.and_then(|bytes| gone.map(|_| bytes + len));
                }
            }
        }
        self.demand = self.demand.min(self.held());
        outcome
    }

    fn take_back(&mut self, block: Block, class: Class, fences: Fences) {
        let chunk = self.chunks.add(block, class);
        self.unowned.add(Batch::of(fences, class, chunk));
        self.transfers.completed += 1;
    }

    /// For a pool that is closing, and whose work is over. Says whether all went, and keeps the rest.
    pub fn return_all_chunks(&mut self) -> bool {
        if let Some(upstream) = &self.shared.upstream {
            let chunks: Vec<_> = self.chunks.over(Range::ALL).collect();
            for (class, _, freed) in self.free_upstream(&chunks, &upstream.stream) {
                if let Ok(Err(refused)) = freed {
                    self.chunks.add(refused.into_parts().1, class);
                }
            }
        }
        self.chunks.bytes() == 0
    }

    fn free_upstream(&mut self, chunks: &[Range], stream: &Stream) -> Vec<(Class, u64, Freed)> {
        let (meter, resource) = (&self.shared.meter, &self.upstream().resource);
        let blocks: Vec<_> = chunks.iter().map(|&chunk| self.chunks.remove(chunk)).collect();
        let free = |(block, class): (Block, Class)| {
            meter.memory_call();
            (class, block.size(), contain(|| resource.free(block, stream)))
        };
        self.send_away(crate::range::total(chunks), || blocks.into_iter().map(free).collect())
    }
}

/// The outer error is a panic.
type Freed = Result<Result<(), FreeError>>;
