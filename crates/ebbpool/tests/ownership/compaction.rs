//! Compacting only some blocks.

use ebbpool::{Compacted, Pool};

use crate::rig::{Filled, Rig};
use crate::{GIB, MIB};

cases!(on [sim, host, cuda]:
    a_handle_is_split_only_if_all_its_blocks_are_named,
    a_moved_block_is_named_by_its_own_address,
);

fn compact(pool: &Pool, named: &[&Filled]) -> Compacted {
    let named: Vec<_> = named.iter().map(|filled| (filled.block.address(), filled.block.size())).collect();
    // SAFETY: nothing uses the pool meanwhile.
    let compacted = unsafe { pool.compact_only(&named) }.unwrap();
    pool.check();
    compacted
}

fn a_handle_is_split_only_if_all_its_blocks_are_named(rig: &Rig) {
    let (pool, s) = (rig.pool(), &rig.stream());
    pool.free(pool.allocate(GIB, s).unwrap(), s).unwrap();
    let (a, b) = (rig.filled(&pool, 3 * MIB + 1, s), rig.filled(&pool, 2 * MIB + 300, s));
    for named in [&[][..], &[&a], &[&b, &b]] {
        let compacted = compact(&pool, named);
        assert!(compacted.copied_bytes == 0 && compacted.skipped_bytes > 0, "{compacted:?}");
    }
    let compacted = compact(&pool, &[&b, &a]);
    assert_eq!((compacted.skipped_bytes, compacted.copied_bytes, compacted.held_bytes), (0, 6 * MIB, 6 * MIB));
    assert!(rig.is_intact(&a, s) && rig.is_intact(&b, s));
}

fn a_moved_block_is_named_by_its_own_address(rig: &Rig) {
    let (pool, s) = (Pool::builder(&rig.device).slack(0.1).build().unwrap(), &rig.stream());
    pool.free(pool.allocate(GIB, s).unwrap(), s).unwrap();
    let [freed, kept] = rig.stripes(&pool, 8, GIB / 8, s);
    freed.into_iter().for_each(|filled| pool.free(filled.block, s).unwrap());
    let moved = rig.filled(&pool, GIB / 4 + 3 * MIB, s);
    assert!(pool.stats().pages_moved > 0);
    kept.into_iter().for_each(|filled| pool.free(filled.block, s).unwrap());
    let unnamed = compact(&pool, &[]);
    assert!(unnamed.copied_bytes == 0 && unnamed.skipped_bytes > 0, "{unnamed:?}");
    let named = compact(&pool, &[&moved]);
    assert_eq!((named.skipped_bytes, named.held_bytes), (0, pool.touched_bytes()));
    assert!(named.copied_bytes > 0 && rig.is_intact(&moved, s));
}
