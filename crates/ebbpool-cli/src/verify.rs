//! `--verify`: marks each block when it is allocated, and checks the marks before it is freed.
//!
//! Every allocation has a tag of its own, so a block that overlaps another, is reused too early or
//! loses a page shows up as a wrong mark. Only the marks are touched, which is what lets a trace
//! larger than the machine's memory be verified on the host backend.

use ebbpool::{Block, Stream};
use ebbpool_kernels::{Kernels, Mark, marks};
use ebbpool_trace::Op;

use crate::failure::{Failure, Result};
use crate::replayer::Watcher;

#[derive(Clone, Copy, Default)]
struct Marked {
    tag: u64,
    stream: u16,
    /// Where the block was. Its marks go with it if it is relocated.
    origin: u64,
}

pub struct Verifier<'a> {
    streams: &'a [Stream],
    /// On a GPU kernels do the work, and the host never waits. Waiting would hide a missing fence.
    kernels: Option<&'a Kernels>,
    by_slot: Vec<Marked>,
    latest_tag: u64,
}

impl<'a> Verifier<'a> {
    pub fn new(streams: &'a [Stream], kernels: Option<&'a Kernels>, slots: usize) -> Self {
        Self { streams, kernels, by_slot: vec![Marked::default(); slots], latest_tag: 0 }
    }
}

impl Watcher for Verifier<'_> {
    fn after_allocate(&mut self, op: &Op, block: &Block) -> Result<()> {
        self.latest_tag += 1;
        let (tag, stream) = (self.latest_tag, &self.streams[usize::from(op.stream)]);
        self.by_slot[op.slot as usize] = Marked { tag, stream: op.stream, origin: block.address() };
        match self.kernels {
            // SAFETY: the stream is live, and the block was just allocated on it.
            Some(kernels) => unsafe { kernels.mark(stream.as_raw(), block.address(), block.size(), tag, 0) }?,
            None => {
                for mark in marks(block.address(), block.size(), tag) {
                    // SAFETY: the mark lies in the block, which was just allocated on this stream.
                    unsafe { stream.write(mark.address(), mark.bytes()) }?;
                }
            }
        }
        Ok(())
    }

    fn before_free(&mut self, op: &Op, block: &Block) -> Result<()> {
        let Marked { tag, stream: marked_on, origin } = self.by_slot[op.slot as usize];
        let stream = &self.streams[usize::from(op.stream)];
        if marked_on != op.stream {
            stream.wait_for(&self.streams[usize::from(marked_on)])?;
        }
        match self.kernels {
            Some(kernels) => {
                // SAFETY: the stream is live, and the block's free is ordered after this on it.
                Ok(unsafe { kernels.check_moved(stream.as_raw(), origin, block.address(), block.size(), tag) }?)
            }
            None => read_back(stream, block, origin, tag),
        }
    }

    fn finish(&mut self) -> Result<()> {
        match self.kernels.map(Kernels::mismatches).transpose()? {
            None | Some(0) => Ok(()),
            Some(bytes) => Err(Failure::Verify(format!("{bytes} marked bytes changed while their blocks were live"))),
        }
    }
}

fn read_back(stream: &Stream, block: &Block, origin: u64, tag: u64) -> Result<()> {
    for mark in marks(origin, block.size(), tag) {
        let offset = mark.address() - origin;
        let found = &mut [0; Mark::MAX_BYTES][..mark.bytes().len()];
        // SAFETY: the mark lies in the block, which is live, and the stream is ordered after its writer.
        unsafe { stream.read(block.address() + offset, found) }?;
        if found != mark.bytes() {
            return Err(Failure::Verify(format!(
                "allocation {tag}, of {} bytes at {:#x}, holds {found:02x?} at offset {offset} where {:02x?} was written",
                block.size(),
                block.address(),
                mark.bytes(),
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use ebbpool::sim::Sim;
    use ebbpool::{Device, Pool};
    use ebbpool_trace::ReadOptions;

    use super::*;
    use crate::failure::OTHER;
    use crate::replayer::Replayer;

    const SIZE: u64 = 5 << 20;
    const PAGE: u64 = 2 << 20;

    /// Chooses the byte to zero, from a block's address.
    type Victim = fn(u64) -> u64;

    /// A verifier in a program that overwrites one byte of each block.
    struct Scribbler<'a>(Verifier<'a>, Victim);

    impl Watcher for Scribbler<'_> {
        fn after_allocate(&mut self, op: &Op, block: &Block) -> Result<()> {
            self.0.after_allocate(op, block)?;
            // SAFETY: every victim lies in the block, which was just allocated on this stream.
            Ok(unsafe { self.0.streams[0].write(self.1(block.address()), &[0]) }?)
        }

        fn before_free(&mut self, op: &Op, block: &Block) -> Result<()> {
            self.0.before_free(op, block)
        }

        fn finish(&mut self) -> Result<()> {
            self.0.finish()
        }
    }

    fn catches_each_changed_mark(device: &Device, kernels: impl Fn() -> Option<Kernels>) {
        let allocate = format!("Action,Pointer,Size,Stream\nallocate,0x100,{SIZE},0\n");
        let freed_elsewhere = format!("{allocate}free,0x100,{SIZE},0x55\n");
        let victims: [(Victim, bool); 4] = [
            (|start| start, true),
            (|start| (start + 1).next_multiple_of(PAGE), true),
            (|start| start + SIZE - 1, true),
            (|start| start + 100, false),
        ];
        for log in [allocate, freed_elsewhere] {
            let trace = ebbpool_trace::read(log.as_bytes(), &ReadOptions::default()).unwrap();
            for (victim, is_marked) in victims {
                let streams = [(); 2].map(|()| Stream::new(device).unwrap());
                let (pool, kernels) = (Pool::new(device).unwrap(), kernels());
                let watcher = Scribbler(Verifier::new(&streams, kernels.as_ref(), 1), victim);
                let mut replayer = Replayer::new(&pool, &streams, &trace, watcher);
                match replayer.run(trace.ops()).and_then(|()| replayer.finish()) {
                    Err(failure @ Failure::Verify(_)) if is_marked => assert_eq!(failure.status(), OTHER),
                    Ok(()) if !is_marked => {}
                    other => panic!("marked: {is_marked}, but {other:?}"),
                }
            }
        }
    }

    #[test]
    fn a_changed_mark_is_caught_at_the_free_or_at_the_end() {
        catches_each_changed_mark(&Device::host().unwrap(), || None);
        catches_each_changed_mark(&Sim::new(1 << 30).device(), || None);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_changed_mark_is_caught_by_the_kernels() {
        catches_each_changed_mark(&Device::cuda(0).unwrap(), || Some(Kernels::load(0).unwrap()));
    }
}
