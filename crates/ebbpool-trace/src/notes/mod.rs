//! Gathers the [`Details`] beside a trace, for every reader.
//!
//! Nothing here can fail, so an input gives the same operations and statistics with details as without.

mod held;
mod sites;

use std::hash::Hash;

pub(crate) use self::held::{Held, Ranges};
pub(crate) use self::sites::{Sites, shorten};
use crate::streams::Streams;
use crate::{Details, Failure, limits};

/// Stands for no site until the end, when it is known whether any allocation has one.
const UNKNOWN: u32 = u32::MAX;

/// `K` tells streams apart, as in [`Streams`].
pub(crate) struct Notes<K> {
    pub sites: Sites,
    details: Details,
    allocations: usize,
    /// The stream of each failure, which may get its number only later.
    failed_on: Vec<K>,
    first_time: Option<f64>,
    times_lost: bool,
}

impl<K: Hash + Eq> Notes<K> {
    pub fn new() -> Self {
        Self {
            sites: Sites::default(),
            details: Details::default(),
            allocations: 0,
            failed_on: Vec::new(),
            first_time: None,
            times_lost: false,
        }
    }

    /// Every allocation of an input has an address, or none has.
    #[inline]
    pub fn allocation(&mut self, address: Option<u64>, site: Option<u32>) {
        self.details.addresses.extend(address);
        if let Some(site) = site {
            self.details.site_of.resize(self.allocations, UNKNOWN);
            self.details.site_of.push(site);
        }
        self.allocations += 1;
    }

    /// Gives a time, in seconds from any origin, to those of the first `ops` operations that have none yet.
    /// One that is unknown costs all the others, since a time axis with guesses in it would mislead.
    #[inline]
    pub fn time(&mut self, ops: usize, time: impl FnOnce() -> Option<f64>) {
        let seconds = &mut self.details.seconds;
        if self.times_lost || seconds.len() == ops {
            return;
        }
        let since = time().map(|time| (time - *self.first_time.get_or_insert(time)) as f32);
        match since.filter(|since| since.is_finite()) {
            Some(since) => seconds.resize(ops, since.max(seconds.last().copied().unwrap_or(0.0))),
            None => (*seconds, self.times_lost) = (Vec::new(), true),
        }
    }

    pub fn failure(&mut self, failure: Failure, stream: K) {
        self.details.failures.truncate(limits::FAILURES - 1);
        self.failed_on.truncate(limits::FAILURES - 1);
        self.details.failures.push(failure);
        self.failed_on.push(stream);
    }

    pub fn finish(mut self, ops: usize, streams: &Streams<K>) -> Details {
        let mut details = self.details;
        if !details.site_of.is_empty() {
            details.site_of.resize(self.allocations, UNKNOWN);
            let mut unknown = None;
            for site in details.site_of.iter_mut().filter(|site| **site == UNKNOWN) {
                *site = *unknown.get_or_insert_with(|| self.sites.unknown());
            }
        }
        if let Some(&last) = details.seconds.last() {
            details.seconds.resize(ops, last);
        }
        for (failure, stream) in details.failures.iter_mut().zip(&self.failed_on) {
            failure.stream = streams.find(stream);
        }
        details.streams = streams.names().to_vec();
        (details.sites, details.frames) = self.sites.finish();
        details.addresses.shrink_to_fit();
        details.site_of.shrink_to_fit();
        details.seconds.shrink_to_fit();
        details.failures.shrink_to_fit();
        details
    }
}
