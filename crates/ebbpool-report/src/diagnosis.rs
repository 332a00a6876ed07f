//! Why each recorded allocation failed.
//!
//! A log does not give the size of the device, so a failure is judged by what the program is known to have had: the
//! most that was live before, what its allocator held, and what that could still take.

use ebbpool_trace::{Failure, Trace};
use serde::Serialize;

use crate::Result;
use crate::census::live_bytes;
use crate::recorded::held_bytes;
use crate::rehearsal::Rehearsal;
use crate::running::Running;

/// Later failures are only counted.
const MOST: usize = 1000;

/// Why an allocation failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Cause {
    /// The program had enough memory for the request and all that was live, but not in one piece.
    Fragmentation,
    /// The request and what was live came to more than the program is known to have had.
    Exhaustion,
}

/// One recorded failure, and its cause.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// How many allocations and frees came before it.
    pub position: usize,
    /// Its line, in a text file.
    pub line: Option<u64>,
    /// The size asked for.
    pub requested_bytes: u64,
    /// What was live then.
    pub live_bytes: u64,
    /// The most memory that the program is known to have had then.
    pub available_bytes: u64,
    /// Whether the request and what was live fit in that.
    pub cause: Cause,
    /// Whether ebbpool serves the request under [`Verdict::trial_limit_bytes`](crate::Verdict::trial_limit_bytes).
    pub served: bool,
}

pub fn diagnose(trace: &Trace, running: Option<&Running>) -> Vec<Diagnosis> {
    let (mut figures, mut next, mut live, mut peak, mut held) = (live_bytes(trace).zip(held_bytes(trace)), 0, 0, 0, 0);
    let judge = |failure: &Failure| {
        for now in figures.by_ref().take(failure.at + 1 - next) {
            ((live, held), peak) = (now, now.0.max(peak));
        }
        next = failure.at + 1;
        let (held, room) = running.map_or((held, failure.device_free_bytes), |pool| pool.held_and_room());
        // If there was room for the whole request, something else was in the way, and the room was not the program's.
        let available_bytes = peak.max(held.saturating_add(room.filter(|&room| room < failure.size).unwrap_or(0)));
        let fits = live.checked_add(failure.size).is_some_and(|needed| needed <= available_bytes);
        Diagnosis {
            position: failure.at,
            line: failure.line,
            requested_bytes: failure.size,
            live_bytes: live,
            available_bytes,
            cause: if fits { Cause::Fragmentation } else { Cause::Exhaustion },
            served: false,
        }
    };
    trace.details().failures.iter().take(MOST).map(judge).collect()
}

/// Replays under `limit`, and makes each failed request again at its moment.
pub fn retry(trace: &Trace, diagnoses: &mut [Diagnosis], limit: u64) -> Result<()> {
    let (mut rehearsal, mut at) = (Rehearsal::new(trace, Some(limit))?, 0);
    for (diagnosis, failure) in diagnoses.iter_mut().zip(&trace.details().failures) {
        if !rehearsal.complete(&trace.ops()[std::mem::replace(&mut at, failure.at)..failure.at])? {
            break;
        }
        diagnosis.served = rehearsal.serves(failure.size, failure.stream.unwrap_or(0))?;
    }
    Ok(())
}
