//! Scopes and workspaces.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ebbpool::{Resource, Result};

use crate::ordering::slow_copy;
use crate::rig::{Kind, Rig, out_of_memory};
use crate::{ALL, ROOM, assert_all};

cases!(on [sim, host, cuda]:
    a_scope_frees_everything_on_an_error_and_on_a_panic,
    what_is_kept_belongs_to_the_scope_outside,
    a_kept_buffer_remembers_its_streams,
    a_forgotten_buffer_is_freed_at_the_end_and_after_its_work,
    a_scope_holds_nothing_longer_than_no_scope_would,
    a_scope_refuses_anothers_block_and_gives_it_back,
    a_workspace_is_freed_however_its_work_ends,
);

fn a_scope_frees_everything_on_an_error_and_on_a_panic(rig: &Rig) {
    let (pool, s) = (rig.pool_within(ROOM), &rig.stream());
    let work = |last: &dyn Fn() -> Result<()>| {
        let scope = pool.scope()?;
        let _held = (scope.zeroed::<u8>(10, s)?, scope.allocate(20, s)?, scope.buffer::<u8>(0, s)?);
        assert_eq!(pool.stats().live_bytes, 30);
        last()
    };
    out_of_memory(work(&|| pool.buffer::<u8>(ALL, s).map(drop)));
    let panic = catch_unwind(AssertUnwindSafe(|| work(&|| panic!("on purpose")))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"on purpose"));
    assert_eq!((pool.stats().live_bytes, pool.stats().frees), (0, 4));
}

fn what_is_kept_belongs_to_the_scope_outside(rig: &Rig) {
    let (pool, s) = (rig.pool(), rig.stream_of(Kind::Raw));
    let outer = pool.scope().unwrap();
    let inner = outer.scope().unwrap();
    let [lost, once, twice] = [1, 2, 4].map(|len| inner.from_host(&vec![len as u8; len], &s).unwrap());
    std::mem::forget((lost, inner.keep(once).unwrap()));
    let twice = inner.keep(twice).unwrap();
    drop(inner);
    assert_eq!(pool.stats().live_bytes, 6);
    let twice = outer.keep(twice).unwrap();
    drop(outer);
    assert_eq!((pool.stats().live_bytes, twice.to_vec(&s).unwrap()), (4, vec![4; 4]));
    twice.free().unwrap();
    assert_eq!(pool.stats().live_bytes, 0);
}

fn a_kept_buffer_remembers_its_streams(rig: &Rig) {
    let (pool, a, b) = (rig.pool_within(ROOM), &rig.stream(), &rig.stream());
    let scope = pool.scope().unwrap();
    let buffer = scope.zeroed(ALL, a).unwrap();
    let copy = slow_copy(rig, &buffer, b);
    drop(scope.keep(buffer).unwrap());
    pool.buffer::<u8>(ALL, a).unwrap().fill(1, a).unwrap();
    assert_all(copy.to_vec(b), 0);
}

fn a_forgotten_buffer_is_freed_at_the_end_and_after_its_work(rig: &Rig) {
    let (pool, a, b) = (rig.pool_within(ROOM), rig.stream_of(Kind::Raw), rig.stream_of(Kind::Raw));
    let scope = pool.scope().unwrap();
    let buffer = scope.zeroed(ALL, &a).unwrap();
    let copy = slow_copy(rig, &buffer, &b);
    std::mem::forget(buffer.into_shared());
    drop(b);
    drop(scope);
    pool.buffer::<u8>(ALL, &a).unwrap().fill(1, &a).unwrap();
    assert_all(copy.to_vec(&a), 0);
}

fn a_scope_holds_nothing_longer_than_no_scope_would(rig: &Rig) {
    let (pool, s) = (rig.pool(), &rig.stream());
    let scope = pool.scope().unwrap();
    for _ in 0..20 {
        scope.zeroed::<u8>(1000, s).unwrap().resize(24, s).unwrap();
    }
    assert_eq!((pool.stats().peak_live_bytes, pool.stats().live_bytes), (1024, 0));
}

fn a_scope_refuses_anothers_block_and_gives_it_back(rig: &Rig) {
    let (pool, s) = (rig.pool(), &rig.stream());
    let (one, other) = (pool.scope().unwrap(), pool.scope().unwrap());
    let (block, _same_ticket) = (one.allocate(1, s).unwrap(), other.allocate(2, s).unwrap());
    let block = other.free(block, s).unwrap_err().into_block();
    let block = pool.free(block, s).unwrap_err().into_block();
    one.free(block, s).unwrap();
    assert_eq!(pool.stats().live_bytes, 2);
}

fn a_workspace_is_freed_however_its_work_ends(rig: &Rig) {
    let (pool, a, b) = (rig.pool_within(ROOM), &rig.stream(), &rig.stream());
    let found = pool.with_workspace(ALL, a, |mut work| work.fill(3, b).and_then(|()| work.to_vec(a)));
    assert_all(found.unwrap(), 3);
    let panics = || pool.with_workspace::<u8, ()>(ALL, a, |mut work| panic!("{:?}", work.fill(4, b)));
    assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
    assert_eq!((pool.stats().allocations, pool.stats().live_bytes), (2, 0));
    assert_all(pool.zeroed(ALL, a).unwrap().to_vec(a), 0);
}
