//! A program may have a stream for each request.

use crate::MIB;
use crate::rig::{Dice, Rig};

cases!(on [sim]:
    thousands_of_streams_with_a_few_bytes_each_share_pages,
    hundreds_of_streams_hold_little_more_than_is_live,
);

fn thousands_of_streams_with_a_few_bytes_each_share_pages(rig: &Rig) {
    let (pool, streams) = (rig.pool(), Vec::from_iter((0..3000).map(|_| rig.stream())));
    let blocks = Vec::from_iter(streams.iter().map(|stream| rig.filled(&pool, 80, stream)));
    assert!(pool.stats().held_bytes <= 64 * MIB && pool.stats().driver_calls < 100, "{:?}", pool.stats());
    assert!(blocks.iter().zip(&streams).all(|(block, stream)| rig.is_intact(block, stream)));
}

fn hundreds_of_streams_hold_little_more_than_is_live(rig: &Rig) {
    let (pool, streams) = (rig.pool(), Vec::from_iter((0..300).map(|_| rig.stream())));
    let (mut dice, mut live) = (Dice(1), Vec::new());
    for _ in 0..20_000 {
        let stream = &streams[dice.below(300) as usize];
        live.push((pool.allocate(dice.size(25), stream).unwrap(), stream));
        if live.len() > 2000 {
            let (block, stream) = live.swap_remove(dice.below(2000) as usize);
            pool.free(block, stream).unwrap();
        }
    }
    let stats = pool.stats();
    assert!(stats.peak_held_bytes <= stats.peak_live_bytes / 10 * 13 + 64 * MIB, "{stats:?}");
}
