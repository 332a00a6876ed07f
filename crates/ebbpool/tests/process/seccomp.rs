//! A process that forbids itself `membarrier` after its locks have come to rely on it.

use std::hint::black_box;
use std::thread;

use ebbpool::Pool;
use ebbpool::internal::BiasedLock;

use crate::{MIB, gpu};

cases!(on [standin]:
    a_pool_serves_other_threads_once_the_barrier_is_refused,
    a_lock_loses_no_update_when_the_barrier_is_refused_and_never_needs_it_again,
);

/// Sets what `membarrier` does on this thread, and on those that it starts. The strictest action so far wins.
fn filter_membarrier(action: u32) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, libc::SYS_membarrier as u32),
        step(BPF_RET | BPF_K, 0, action),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the program, and the case has this process to itself.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &raw const program), 0);
    }
}

const REFUSE: u32 = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;

fn a_pool_serves_other_threads_once_the_barrier_is_refused() {
    let (device, stream) = gpu();
    let pool = Pool::new(&device).unwrap();
    let block = pool.allocate(MIB, &stream).unwrap();
    filter_membarrier(REFUSE);
    thread::scope(|threads| drop(threads.spawn(|| pool.free(block, &stream).unwrap())));
    assert_eq!((pool.stats().frees, pool.trim(0).unwrap().held_bytes), (1, 0));
}

fn a_lock_loses_no_update_when_the_barrier_is_refused_and_never_needs_it_again() {
    let lock = BiasedLock::new(0u64);
    let add = |times| {
        for _ in 0..times {
            let mut count = lock.lock();
            *count = black_box(*count) + 1;
        }
    };
    let contend = || {
        // Long enough for the favour to come back, if it could.
        add(100_000);
        thread::scope(|threads| {
            threads.spawn(|| add(100_000));
            add(1_000_000);
        });
    };
    for action in [REFUSE, libc::SECCOMP_RET_KILL_PROCESS] {
        add(1);
        filter_membarrier(action);
        contend();
    }
    assert_eq!(*lock.lock(), 2 * 1_200_001);
}
