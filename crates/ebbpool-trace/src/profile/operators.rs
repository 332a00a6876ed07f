//! The operators and Python calls of a profiler trace. Those that enclose a memory event in time, on its thread, are its
//! call stack.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::json::{Event, Scalar};
use crate::limits::{OPERATORS, SITE_FRAMES};
use crate::notes::Sites;

/// Those of the host's operators, the program's own labels and Python's calls, in every version.
const CATEGORIES: [&str; 4] = ["cpu_op", "Operator", "user_annotation", "python_function"];

struct Operator {
    thread: u64,
    start: f64,
    end: f64,
    frame: u32,
}

#[derive(Default)]
pub(super) struct Operators {
    pub sites: Sites,
    all: Vec<Operator>,
}

impl Operators {
    /// Keeps `event` if it is one.
    pub fn consider(&mut self, event: &Event) {
        let is_one = matches!(&event.cat, Scalar::Text(category) if CATEGORIES.contains(&&**category));
        if let (true, Some(start), Some(duration)) = (is_one, event.ts.number(), event.dur.number())
            && self.all.len() < OPERATORS
        {
            let (name, file, line) = python_call(&event.name.0).unwrap_or((&event.name.0, b"", 0));
            // A built-in method is named with the address of its object, which would make each call a frame of its own.
            let name =
                memchr::memmem::find(name, b" object at 0x").map_or(name.into(), |end| [&name[..end], b">"].concat());
            let frame = self.sites.frame(&name, file, line);
            self.all.push(Operator { thread: thread(event), start, end: start + duration, frame });
        }
    }

    /// The site of each of `moments`, which are a thread and a time, and ascend in time.
    pub fn sites_at(&mut self, moments: &[(u64, f64)]) -> Vec<Option<u32>> {
        // Of two that start together, the longer encloses the other, or else the one that is listed first.
        self.all
            .sort_by(|a, b| a.thread.cmp(&b.thread).then(a.start.total_cmp(&b.start)).then(b.end.total_cmp(&a.end)));
        let mut order: Vec<_> = (0..moments.len()).collect();
        order.sort_by_key(|&index| moments[index].0);
        let (mut later, mut open) = (self.all.iter().peekable(), Vec::<&Operator>::new());
        let (mut found, mut frames) = (vec![None; moments.len()], Vec::new());
        for index in order {
            let (thread, time) = moments[index];
            let close = |open: &mut Vec<&Operator>, time| {
                while open.pop_if(|last| last.thread != thread || last.end < time).is_some() {}
            };
            while let Some(next) = later.next_if(|next| (next.thread, next.start) <= (thread, time)) {
                close(&mut open, next.start);
                open.push(next);
            }
            close(&mut open, time);
            frames.clear();
            frames.extend(open.iter().rev().take(SITE_FRAMES).filter(|one| one.end >= time).map(|one| one.frame));
            found[index] = self.sites.site(&frames);
        }
        found
    }
}

/// A number for the thread that `event` is on.
pub(super) fn thread(event: &Event) -> u64 {
    let [process, thread] = [&event.pid, &event.tid].map(|id| match id {
        Scalar::Whole(number) => (*number, ""),
        Scalar::Text(name) => (0, &**name),
        _ => (0, ""),
    });
    BuildHasherDefault::<DefaultHasher>::new().hash_one((process, thread))
}

/// The parts of `FILE(LINE): FUNCTION`.
fn python_call(name: &[u8]) -> Option<(&[u8], &[u8], u32)> {
    let (place, function) = str::from_utf8(name).ok()?.split_once("): ")?;
    let (file, line) = place.rsplit_once('(')?;
    Some((function.as_bytes(), file.as_bytes(), line.parse().ok()?))
}
