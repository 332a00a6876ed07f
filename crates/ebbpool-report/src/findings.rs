//! What one walk along a trace finds at the moments that matter: the peak, the most held, and each failure.

use ebbpool_trace::Trace;

use crate::census::peak_at;
use crate::diagnosis::{Diagnosis, judged};
use crate::holding::{Holding, misplaced_bytes};
use crate::ranking::{self, SiteSum};
use crate::running::Running;
use crate::splits::{self, Split};
use crate::walk::{Moment, Walk, knows_held, most_held_at};

#[derive(Default)]
pub struct Findings {
    pub peak_sites: Vec<SiteSum>,
    /// Only if the input names no sites.
    pub peak_sizes: Vec<SiteSum>,
    pub misplaced_bytes: u64,
    pub at_peak: Option<Holding>,
    pub at_most_held: Option<Holding>,
    pub failures: Vec<Diagnosis>,
    /// These are of the last failure.
    pub at_failure: Option<Holding>,
    pub failure_sites: Vec<SiteSum>,
    pub worst_split: Option<Split>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Stop {
    Peak,
    MostHeld,
    Failure(usize),
}

pub fn find(trace: &Trace, running: Option<&Running>) -> Findings {
    let (details, failures) = (trace.details(), Vec::from_iter(judged(trace)));
    let at_failures = failures.iter().map(|failure| Moment { at: failure.at, heap_events: failure.heap_events });
    let mut stops = Vec::from_iter(at_failures.zip((0..).map(Stop::Failure)));
    stops.push((Moment { at: peak_at(trace), heap_events: 0 }, Stop::Peak));
    stops.extend(most_held_at(trace).map(|moment| (moment, Stop::MostHeld)));
    stops.sort_unstable();

    let (mut walk, mut found) = (Walk::new(trace), Findings::default());
    for (moment, stop) in stops {
        walk.go_to(moment);
        let holding = |picture, held| knows_held(details).then(|| Holding::new(&walk, picture, held));
        match stop {
            Stop::Peak => {
                let picture = walk.picture();
                found.peak_sites = ranking::by_site(&walk.census, details);
                found.peak_sizes = if details.site_of.is_empty() { ranking::by_size(&walk.census) } else { Vec::new() };
                (found.at_peak, found.misplaced_bytes) =
                    (holding(&picture, walk.held_bytes()), misplaced_bytes(&walk, &picture));
            }
            Stop::MostHeld => found.at_most_held = holding(&walk.picture(), walk.held_bytes()),
            Stop::Failure(index) => {
                let failure = failures[index];
                found.failures.push(Diagnosis::new(failure, &walk, details, running));
                if index + 1 == failures.len() {
                    let picture = walk.picture();
                    found.at_failure = holding(&picture, failure.held_bytes.unwrap_or(walk.held_bytes()));
                    found.failure_sites = ranking::by_site(&walk.census, details);
                    found.worst_split = splits::find(&picture, failure.size).first().copied();
                }
            }
        }
    }
    found
}
