//! The driver is asked for the size of a page, so a pool must work with any.

use crate::sim::{Sim, Usage};
use crate::{Pool, Stream};

const MIB: u64 = 1 << 20;

#[test]
fn a_pool_grows_moves_and_releases_pages_of_any_size() {
    for page in [4 << 10, 64 << 10, 512 << 10, 16 * MIB, 64 * MIB] {
        let unit = page.max(2 * MIB);
        let sim = Sim::with_page(32 * unit, page);
        let (pool, stream) = (Pool::new(&sim.device()).unwrap(), Stream::new(&sim.device()).unwrap());
        let allocate = |(size, byte): (u64, u8)| {
            let block = pool.allocate(size, &stream).unwrap();
            // SAFETY: the block is live.
            unsafe { stream.fill(block.address(), size, byte) }.unwrap();
            (block, byte)
        };
        let mut live = Vec::from([(1000, 1), (300 << 10, 2)].map(allocate));
        let pairs: Vec<_> = (3..8).map(|byte| [(4 * unit, 0), (unit + 256, byte)].map(allocate)).collect();
        for [(hole, _), kept] in pairs {
            pool.free(hole, &stream).unwrap();
            live.push(kept);
        }
        // No hole is this long, and the device has too little left.
        live.push(allocate((12 * unit, 8)));
        // SAFETY: nothing else uses the pool.
        unsafe { pool.compact() }.unwrap();
        pool.check();
        for (block, byte) in live {
            for offset in [0, block.size() / 2, block.size() - 1] {
                let mut found = [0];
                // SAFETY: the block is live.
                unsafe { stream.read(block.address() + offset, &mut found) }.unwrap();
                assert_eq!(found, [byte], "pages of {page}");
            }
            pool.free(block, &stream).unwrap();
        }
        assert_eq!(pool.trim(0).unwrap().held_bytes, 0, "pages of {page}");
        drop((pool, stream));
        assert_eq!((sim.violations(), sim.usage()), (vec![], Usage::default()), "pages of {page}");
    }
}
