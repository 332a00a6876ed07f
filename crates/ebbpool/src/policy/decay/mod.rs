//! How much to keep: a pure function of demand and time. Knows nothing of threads, clocks or memory.
//!
//! Thrashing is releasing what will be wanted again. So the policy keeps the peak of recent demand, and how far
//! back "recent" reaches doubles whenever the pool has to take back what it has just released.

mod footprint;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use footprint::Footprint;

use crate::tuning::*;

/// When a pool returns memory without being asked.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Release {
    /// It keeps what recent demand needed, and a thread of its own gradually returns the rest.
    #[default]
    Auto,
    /// It returns memory only in a trim. It has no thread for that, and gives other pools nothing.
    Never,
    /// It returns memory the moment that it is free. This thrashes, and is here to measure how much.
    Immediate,
}

/// What the pool did since the last sample.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Sample {
    pub live: u64,
    pub peak_live: u64,
    pub held: u64,
    pub grown: u64,
    /// Whether anything was allocated.
    pub active: bool,
    /// Whether the device is running short for others.
    pub short: bool,
}

/// What may be released now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Allowance {
    /// The free bytes to keep, in whole handles, for demand to come back to.
    spare: u64,
    low_memory: bool,
}

impl Allowance {
    /// All that is free, at once.
    pub const ALL: Self = Self { spare: 0, low_memory: true };

    pub fn spare(self) -> u64 {
        self.spare
    }

    /// How much of `excess` bytes to release in this step.
    pub fn step(self, excess: u64) -> u64 {
        if self.low_memory { excess } else { excess.min(MIN_RELEASE_BYTES.max(excess / RELEASE_DIVISOR)) }
    }
}

/// Releases in quick succession, and the growth since the first.
#[derive(Debug, Clone, Copy)]
struct Episode {
    until: Duration,
    released: u64,
    regrown: u64,
}

#[derive(Debug)]
pub(crate) struct DecayPolicy {
    footprint: Footprint,
    /// Each demand that no later one has reached, and its time. So the oldest in any window is its peak.
    peaks: VecDeque<(Duration, u64)>,
    window: Duration,
    /// When a much shorter window would last have kept less.
    window_needed: Duration,
    episode: Option<Episode>,
}

impl Default for DecayPolicy {
    fn default() -> Self {
        let (footprint, peaks, window_needed) = Default::default();
        Self { footprint, peaks, window: SHORTEST_WINDOW, window_needed, episode: None }
    }
}

impl DecayPolicy {
    pub fn observe(&mut self, now: Duration, sample: Sample) -> Allowance {
        let demand = self.footprint.of(sample.held, sample.grown, sample.peak_live, sample.active);
        self.peaks.retain(|&(at, peak)| peak > demand && now - at <= LONGEST_WINDOW);
        self.peaks.push_back((now, demand));
        self.shorten(now);
        self.lengthen(now, sample);
        let keep = self.peak(now, if sample.short { self.window / LOW_MEMORY_SPEEDUP } else { self.window });
        Allowance { spare: keep.saturating_sub(sample.live), low_memory: sample.short }
    }

    /// Notes that `bytes` of an allowance were released.
    pub fn released(&mut self, now: Duration, bytes: u64) {
        if bytes > 0 {
            let earlier = self.episode.map_or(0, |episode| episode.released);
            self.episode = Some(Episode { until: now, released: earlier + bytes, regrown: 0 });
        }
    }

    fn peak(&self, now: Duration, window: Duration) -> u64 {
        self.peaks.iter().find(|&&(at, _)| now - at <= window).map_or(0, |&(_, peak)| peak)
    }

    fn lengthen(&mut self, now: Duration, sample: Sample) {
        self.episode = self.episode.filter(|episode| now - episode.until <= THRASHING_TIME);
        let Some(episode) = &mut self.episode else { return };
        episode.regrown += sample.grown;
        if episode.regrown > MIN_RELEASE_BYTES.min(episode.released / THRASHING_DIVISOR) {
            self.window = LONGEST_WINDOW.min(self.window * if sample.short { LOW_MEMORY_SPEEDUP } else { 2 });
            (self.window_needed, self.episode) = (now, None);
        }
    }

    /// Halves the window once half of that would have done, on a full device too, for several windows running. So a shorter
    /// one never brings the thrashing back.
    fn shorten(&mut self, now: Duration) {
        let shorter = self.peak(now, self.window / (4 * LOW_MEMORY_SPEEDUP));
        if self.peak(now, self.window) > shorter + shorter / WINDOW_TOLERANCE_DIVISOR {
            self.window_needed = now;
        }
        while self.window > SHORTEST_WINDOW && now - self.window_needed >= CALM_WINDOWS * self.window {
            self.window_needed += CALM_WINDOWS * self.window;
            self.window /= 2;
        }
    }
}
