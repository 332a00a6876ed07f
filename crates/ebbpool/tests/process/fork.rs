//! Running part of a case in a forked child.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `work` in a child, and says whether it ended well. The parent gets `inherited` back.
pub fn in_child<T>(inherited: T, work: impl FnOnce(T)) -> (bool, T) {
    let mut status = -1;
    // SAFETY: the child never returns to the test runner. The alarm ends it if it hangs.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            libc::_exit(catch_unwind(AssertUnwindSafe(|| work(inherited))).is_err().into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    (status == 0, inherited)
}
