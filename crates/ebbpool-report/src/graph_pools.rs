//! Which allocations of a trace were in private pools, so that a replay can put them in graph pools.

use std::collections::BTreeMap;

use ebbpool_trace::Trace;

use crate::walk::Walk;

/// What a replay does about a private pool before an operation.
#[derive(Clone, Copy)]
pub enum Step {
    /// The pool already held this much when the recording began. Its graphs keep that, although no block may be live.
    Hold { pool: u16, bytes: u64, stream: u16 },
    /// The operation allocates in it.
    Allocate(u16),
    /// All of its memory has gone back.
    End(u16),
}

/// Each with the index of its operation, ascending.
pub fn steps(trace: &Trace) -> Vec<(usize, Step)> {
    let details = trace.details();
    if details.heap.iter().all(|event| event.kind.private_pool == 0) {
        return Vec::new();
    }
    let mut walk = Walk::new(trace);
    let at_start = BTreeMap::from_iter(walk.private_pools());
    let (mut steps, mut first_streams) = (Vec::new(), BTreeMap::new());
    for (index, op) in trace.ops().iter().enumerate() {
        let (block, is_new) = walk.step();
        let pool = block.address.filter(|_| is_new).map_or(0, |address| walk.private_pool_at(address));
        steps.extend(walk.take_emptied_pools().into_iter().map(|pool| (index, Step::End(pool))));
        if pool > 0 {
            first_streams.entry(pool).or_insert(op.stream);
            steps.push((index, Step::Allocate(pool)));
        }
    }
    let hold = |(pool, bytes)| (0, Step::Hold { pool, bytes, stream: first_streams.get(&pool).copied().unwrap_or(0) });
    at_start.into_iter().map(hold).chain(steps).collect()
}
