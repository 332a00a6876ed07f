//! The biased lock's memory orderings, under loom. Run it with `scripts/test-interleavings`.
//!
//! The lock's own two files are compiled here against `sync.rs` beside this one. Loom fails a case if two uses of a
//! count are not ordered, in any schedule and with any stale load that it can produce.
#![cfg(shuttle)]

#[path = "../../src/base/biased.rs"]
mod biased;
mod sync;
#[path = "../../src/base/threads.rs"]
mod threads;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use biased::BiasedLock;
use loom::cell::UnsafeCell;
use sync::{self as fork, spawn};

#[derive(Clone)]
struct Count(Arc<BiasedLock<UnsafeCell<u32>>>);

fn add_one(count: &UnsafeCell<u32>) -> u32 {
    // SAFETY: loom checks that nobody else has it.
    count.with_mut(|count| unsafe {
        *count += 1;
        *count
    })
}

impl Count {
    /// It favours the first thread to lock it.
    fn new() -> Self {
        Self(Arc::new(BiasedLock::new(UnsafeCell::new(0))))
    }

    fn favouring_me() -> Self {
        let count = Self::new();
        drop(count.0.lock());
        count
    }

    fn add(&self) {
        add_one(&self.0.lock());
    }

    fn try_add(&self) -> u32 {
        self.0.try_lock().map(|count| add_one(&count)).is_some().into()
    }

    fn total(&self) -> u32 {
        add_one(&self.0.lock()) - 1
    }

    fn elsewhere<T: 'static>(&self, work: impl FnOnce(Self) -> T + 'static) -> loom::thread::JoinHandle<T> {
        let count = self.clone();
        spawn(move || work(count))
    }
}

/// Runs `case` in every schedule with up to `LOOM_MAX_PREEMPTIONS` preemptions.
fn explore(case: fn()) {
    // Only the first call has a barrier, and every schedule must start alike.
    loom::model(|| assert!(threads::enable_bias()));
    let (mut model, runs) = (loom::model::Builder::new(), Arc::new(AtomicU64::new(0)));
    model.preemption_bound.get_or_insert(2);
    let counted = runs.clone();
    model.check(move || {
        counted.fetch_add(1, Relaxed);
        sync::run(case);
    });
    println!("explored {} schedules", runs.load(Relaxed));
}

#[test]
fn a_visitor_and_the_favoured_thread_exclude_each_other() {
    explore(|| {
        let count = Count::favouring_me();
        let visitor = count.elsewhere(|count| count.add());
        (0..2).for_each(|_| count.add());
        visitor.join().unwrap();
        assert_eq!(count.total(), 3);
    });
}

#[test]
fn the_favour_passes_to_a_visitor_that_keeps_coming() {
    explore(|| {
        let count = Count::favouring_me();
        let visitor = count.elsewhere(|count| (0..3).for_each(|_| count.add()));
        (0..3).for_each(|_| count.add());
        visitor.join().unwrap();
        assert_eq!(count.total(), 6);
    });
}

#[test]
fn a_try_never_enters_beside_the_favoured_thread_or_a_visitor() {
    explore(|| {
        let count = Count::favouring_me();
        let (visitor, trier) = (count.elsewhere(|count| count.add()), count.elsewhere(|count| count.try_add()));
        let added = count.try_add() + trier.join().unwrap();
        visitor.join().unwrap();
        assert_eq!(count.total(), added + 1);
    });
}

#[test]
fn a_visitor_sees_the_work_of_a_thread_that_has_gone_on_to_another_lock() {
    explore(|| {
        let (first, second) = (Count::favouring_me(), Count::favouring_me());
        let visitor = first.elsewhere(|first| first.add());
        first.add();
        second.add();
        visitor.join().unwrap();
        assert_eq!((first.total(), second.total()), (2, 1));
    });
}

#[test]
fn one_flag_serves_a_thread_that_holds_two_locks() {
    for visit in [|| two_locks(0), || two_locks(1)] {
        explore(visit);
    }
}

fn two_locks(visited: usize) {
    let counts = [Count::favouring_me(), Count::favouring_me()];
    let visitor = counts[visited].elsewhere(|count| count.add());
    let [outer, inner] = counts.each_ref().map(|count| count.0.lock());
    add_one(&inner);
    drop(inner);
    add_one(&outer);
    drop(outer);
    visitor.join().unwrap();
    assert_eq!((counts[visited].total(), counts[1 - visited].total()), (2, 1));
}

#[test]
fn the_favour_goes_with_a_flag_to_a_new_thread() {
    static INHERITED: AtomicU64 = AtomicU64::new(0);
    explore(|| {
        let count = Count::new();
        let flag = || threads::flag_or_make().map(std::ptr::from_ref);
        // Nothing but the flag's own global_fence orders these two.
        let first = count.elsewhere(move |count| ((0..2).for_each(|_| count.add()), flag()));
        let heir = count.elsewhere(move |count| (flag(), count.add()));
        let shared = first.join().unwrap().1 == heir.join().unwrap().0;
        INHERITED.fetch_add(shared.into(), Relaxed);
        assert_eq!(count.total(), 3);
    });
    assert!(INHERITED.load(Relaxed) > 0);
}

#[test]
fn a_visitor_excludes_the_heir_to_a_flag() {
    explore(|| {
        let count = Count::new();
        threads::flag_or_make();
        count.elsewhere(|count| count.add()).join().unwrap();
        let heir = count.elsewhere(|count| (0..2).for_each(|_| count.add()));
        count.add();
        heir.join().unwrap();
        assert_eq!(count.total(), 4);
    });
}
