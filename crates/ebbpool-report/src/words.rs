//! The verdict in plain words, for the terminal and the page alike.

use std::fmt;

use ebbpool::internal::Bytes;
use ebbpool_trace::Format;

use crate::diagnosis::{Cause, Diagnosis, first_and_last};
use crate::sim_replay::{MOST_BYTES, PAGE};
use crate::verdict::Verdict;

/// How many failures get a sentence of their own at the top.
const SHOWN_FAILURES: usize = 5;

/// More than an allocator adds to a request when it asks the device.
const ROUNDING_BYTES: u64 = 64 << 20;

impl Verdict {
    /// What to call the allocator that the trace was recorded on, in the middle of a sentence.
    pub(crate) fn recorder(&self) -> &'static str {
        match self.format {
            _ if self.running.is_some() => "the running pool",
            Format::Snapshot => "PyTorch",
            _ => "the recorded allocator",
        }
    }

    pub(crate) fn headline(&self) -> String {
        if !self.input.incomplete {
            return self.finding();
        }
        let so_far = match (self.failures.len(), self.input.allocations) {
            (1.., _) => self.finding(),
            (_, 0) => "It has no allocation.".into(),
            _ => format!("{} was live at its peak, and the program may have needed more.", Bytes(self.peak_live_bytes)),
        };
        format!("The log did not end normally. {so_far}")
    }

    fn finding(&self) -> String {
        let avoidable: Vec<_> = self.failures.iter().filter(|one| one.cause == Cause::Fragmentation).collect();
        let served = avoidable.iter().all(|failure| failure.served) && self.running.is_none() && !self.input.incomplete;
        let had = avoidable.iter().map(|failure| failure.available_bytes).chain(self.recorded_peak_held_bytes);
        let had = had.fold(self.peak_live_bytes, u64::max);
        let rescue = match self.trial_limit_bytes.filter(|_| served) {
            Some(limit) if limit.div_ceil(PAGE) <= had.div_ceil(PAGE) => " ebbpool would have fitted it.".into(),
            Some(limit) => format!(" ebbpool would have needed {}.", Bytes(limit)),
            None => String::new(),
        };
        let of_those = if self.failures.len() as u64 == self.input.recorded_failures { "" } else { " judged" };
        let peak = Bytes(self.peak_live_bytes);
        match (self.failures.len(), avoidable.len(), self.running) {
            (1.., 0, _) => "It ran out of memory by exhaustion: it asked for more than it had.".into(),
            (all, some @ 1.., _) if all == some => format!("It ran out of memory by fragmentation.{rescue}"),
            (all, some @ 1.., _) => {
                format!(
                    "Of {} failures{of_those}, fragmentation caused {} and exhaustion {}.",
                    count(all),
                    count(some),
                    count(all - some)
                )
            }
            (.., Some(pool)) if self.is_still() => {
                format!(
                    "{} is live, and the pool holds {}.",
                    Bytes(pool.stats.live_bytes),
                    Bytes(pool.stats.held_bytes)
                )
            }
            (.., Some(_)) if self.input.allocations == 0 => "Nothing was allocated.".into(),
            _ if self.input.allocations == 0 => "The file has no allocation.".into(),
            _ => match (self.smallest_limit_bytes, if self.is_still() { "was live" } else { "was live at the peak" }) {
                (Some(limit), live) => format!("{peak} {live}, and ebbpool fits it in {}.", Bytes(limit)),
                (None, live) => format!("{peak} {live}."),
            },
        }
    }

    pub(crate) fn sentences(&self) -> Vec<String> {
        let spill = self.running.map(|pool| pool.stats).filter(|stats| stats.peak_spilled_bytes > 0).map(|stats| {
            let (peak, now) = (Bytes(stats.peak_spilled_bytes), Bytes(stats.spilled_bytes));
            format!(
                "The pool has spilled up to {peak} to host memory, where kernels are slow, and has {now} there now."
            )
        });
        self.figures().into_iter().chain(spill).collect()
    }

    fn figures(&self) -> Vec<String> {
        if let Some(pool) = self.running.filter(|_| self.is_still()) {
            let (live, held) = (Bytes(pool.stats.peak_live_bytes), Bytes(pool.stats.peak_held_bytes));
            let limit = pool.limit.map_or("no limit".into(), |limit| format!("a limit of {}", Bytes(limit)));
            let failed = some(pool.stats.failed_allocations, "allocation");
            return vec![format!("Its peaks so far are {live} live and {held} held, with {limit}. {failed} failed.")];
        }
        if self.input.allocations == 0 {
            return Vec::new();
        }
        let (peak, times) = (Bytes(self.peak_live_bytes), |bytes| bytes as f64 / self.peak_live_bytes as f64);
        let (allocations, streams) =
            (some(self.input.allocations, "allocation"), some(self.input.streams as u64, "stream"));
        let mut sentences = vec![match self.is_still() {
            true => format!("{peak} was live, in {} on {streams}.", some(self.input.allocations, "block")),
            false => format!("Peak live was {peak}, over {allocations} on {streams}."),
        }];
        if let Some(held) = self.recorded_peak_held_bytes {
            let sentence = format!("{} held at most {}, {:.2} times that.", self.recorder(), Bytes(held), times(held));
            sentences.push(sentence[..1].to_uppercase() + &sentence[1..]);
        }
        if let Some(limit) = self.smallest_limit_bytes {
            let free = self.peak_held_bytes.map(|held| format!(" With no limit it holds {}.", Bytes(held)));
            let (bytes, times, free) = (Bytes(limit), times(limit), free.unwrap_or_default());
            let reach = if self.input.incomplete { "gets as far as the log does" } else { "completes" };
            sentences.push(format!("ebbpool {reach} under a limit of {bytes}, {times:.3} times peak live.{free}"));
        }
        sentences
    }

    pub(crate) fn shown_failures(&self) -> impl Iterator<Item = &Diagnosis> {
        first_and_last(&self.failures, SHOWN_FAILURES)
    }

    pub(crate) fn explain(&self, failure: &Diagnosis) -> String {
        // A running pool's log may be a file that nobody can open.
        let place = failure.line.filter(|_| self.running.is_none()).map_or_else(
            || format!("After operation {}", count(failure.position)),
            |line| format!("At line {}", count(line)),
        );
        let (asked, live, had) =
            (Bytes(failure.requested_bytes), Bytes(failure.live_bytes), Bytes(failure.available_bytes));
        let needed = Bytes(failure.requested_bytes.saturating_add(failure.live_bytes));
        let why = match failure.cause {
            Cause::Fragmentation => format!("That is fragmentation: it needed {needed}, and it had {had}"),
            Cause::Exhaustion if had.0 == 0 => "That is exhaustion, as far as is known: nothing came before it".into(),
            Cause::Exhaustion if needed.to_string() == had.to_string() => {
                format!("That is exhaustion: it needed a little more than the {had} that it is known to have had")
            }
            Cause::Exhaustion => format!("That is exhaustion: it needed {needed}, and is known to have had only {had}"),
        };
        let spare = failure.device_free_bytes.filter(|free| free.saturating_sub(asked.0) > ROUNDING_BYTES);
        let cap = spare.map_or(String::new(), |free| {
            format!(" The device had {} free, so look for a cap, such as a memory fraction.", Bytes(free))
        });
        let trial = match self.trial_limit_bytes.filter(|_| failure.served || self.running.is_none()).map(Bytes) {
            Some(limit) if failure.served => format!(" ebbpool serves it under a limit of {limit}."),
            Some(limit) if failure.cause == Cause::Fragmentation => format!(" It fails on ebbpool too, under {limit}."),
            _ => String::new(),
        };
        format!("{place}, a request for {asked} failed with {live} live. {why}.{cap}{trial}")
    }

    /// What was skipped or assumed.
    pub(crate) fn notes(&self) -> Vec<String> {
        let unlisted = self.input.recorded_failures - self.shown_failures().count() as u64;
        let counted = [
            (unlisted, "more failure", "not listed here"),
            (self.input.recorded_failures - self.failures.len() as u64, "failure", "only counted, and not judged"),
            (self.input.unmatched_frees, "free", "of a pointer that was not live, skipped. The log may start mid-run"),
            (
                self.input.missing_frees,
                "allocation",
                "at a pointer that was still live, taken to end the earlier block",
            ),
            (self.figures.never_live, "buffer", "with no lifetime, skipped"),
            (
                if self.is_still() { 0 } else { self.earlier },
                "block",
                "from before the recording, counted as live from its start",
            ),
        ];
        let counted = counted.into_iter().filter(|&(number, ..)| number > 0);
        let cut = if self.figures.compression_cut { "The compressed data" } else { "The log" };
        let others = [
            (self.input.incomplete && self.input.cut_off_line.is_none())
                .then(|| "Its program was killed, crashed or is still running, or the disk was full.".into()),
            self.input.cut_off_line.map(|line| format!("{cut} is cut off in line {}, which was skipped.", count(line))),
            self.figures
                .unended_line
                .map(|line| format!("Line {} has no end, so its last number may be short.", count(line))),
            self.is_still().then(|| match self.running {
                Some(_) => "This is the present moment only. A pool with a log gives its whole history.".into(),
                None => "The file has no history, so this is one moment only.".into(),
            }),
            self.smallest_limit_bytes.is_none().then(|| format!("More than {} is not replayed.", Bytes(MOST_BYTES))),
        ];
        let counted = counted.map(|(number, noun, what)| format!("{} {what}.", some(number, noun)));
        counted.chain(others.into_iter().flatten()).collect()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.headline())?;
        let failures = self.shown_failures().map(|failure| self.explain(failure)).collect();
        for part in [self.sentences(), failures, self.notes()].iter().filter(|part| !part.is_empty()) {
            writeln!(f, "\n{}", part.join("\n"))?;
        }
        Ok(())
    }
}

/// A number with its thousands marked.
fn count(number: impl ToString) -> String {
    let mut text = number.to_string();
    (1..text.len()).rev().skip(2).step_by(3).for_each(|at| text.insert(at, ','));
    text
}

fn some(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    #[test]
    fn thousands_are_marked() {
        assert_eq!([0, 999, 1000, 123_456, 1_234_567].map(super::count), ["0", "999", "1,000", "123,456", "1,234,567"]);
    }
}
