//! The fast path allocates nothing on the host. A binary of its own, as it replaces the global allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ebbpool::{Device, Pool, Stream};

const MIB: u64 = 1 << 20;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does all the work, and the counter needs no allocation of its own.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Asserts that `pass` allocates on the host when it is cold, and never once it is warm.
#[track_caller]
fn assert_warms_up(mut pass: impl FnMut()) {
    let [cold, _, warm @ ..] = [(); 6].map(|()| {
        let before = ALLOCATIONS.get();
        pass();
        ALLOCATIONS.get() - before
    });
    assert!(cold > 0, "nothing is being counted");
    assert_eq!(warm, [0; 4]);
}

#[test]
fn warm_operations_allocate_nothing_on_the_host() {
    let device = Device::host().unwrap();
    let (pool, stream) = (Pool::new(&device).unwrap(), Stream::new(&device).unwrap());
    let mut live = Vec::with_capacity(1000);
    assert_warms_up(|| {
        for i in 0..1000 {
            let size = 1 + i * 1_000_003 % (3 * MIB);
            let block =
                if i % 10 == 0 { pool.allocate_aligned(size, 4096, &stream) } else { pool.allocate(size, &stream) };
            live.push(block.unwrap());
            if i % 3 == 2 {
                pool.free(live.swap_remove(i as usize * 31 % live.len()), &stream).unwrap();
            }
        }
        live.drain(..).for_each(|block| pool.free(block, &stream).unwrap());
    });
}

#[test]
fn a_move_that_is_repeated_allocates_nothing_on_the_host() {
    let device = Device::host().unwrap();
    let (pool, stream) = (Pool::builder(&device).limit(24 * MIB).build().unwrap(), Stream::new(&device).unwrap());
    let [first, _middle, last] = [(); 3].map(|()| pool.allocate(8 * MIB, &stream).unwrap());
    [first, last].into_iter().for_each(|block| pool.free(block, &stream).unwrap());
    assert_warms_up(|| pool.free(pool.allocate(16 * MIB, &stream).unwrap(), &stream).unwrap());
    assert!(pool.stats().pages_moved > 0);
}
