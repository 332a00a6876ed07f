//! What the pool keeps for each client.

use crate::base::{Error, Result};
use crate::driver::Device;
use crate::stream::{Caller, ClientId, Reuse, Stream};

pub(super) struct Account {
    /// For the blocks of its graph pools. It stands for no stream, so its memory is never reused without a fence.
    pub graph_stream: Stream,
    pub limit: Option<u64>,
    /// What it has from other allocators, which counts against its limit and the pool's.
    pub external: u64,
    pub retries: u64,
    /// Whether its own allocator would run a collector before it failed, so that its programs may count on that.
    pub needs_collections: bool,
    pub peak_held: u64,
    pub frees_at_trim: u64,
}

#[derive(Default)]
pub(super) struct Accounts(Vec<Account>);

impl Accounts {
    pub fn open(&mut self, device: &Device) -> Result<ClientId> {
        let too_many = || Error::Unavailable("the pool has 255 clients already: reuse one".into());
        let client = ClientId::after(self.0.len()).ok_or_else(too_many)?;
        // SAFETY: the legacy stream always exists.
        let graph_stream = unsafe { Stream::of_client(device, 0, Caller { client, reuse: Reuse::AfterDevice }, true) }?;
        let (limit, external, retries, peak_held, frees_at_trim) = Default::default();
        self.0.push(Account {
            graph_stream,
            limit,
            external,
            retries,
            needs_collections: true,
            peak_held,
            frees_at_trim,
        });
        Ok(client)
    }

    /// The pool's own callers have none.
    pub fn find(&mut self, client: ClientId) -> Option<&mut Account> {
        self.0.get_mut(client.index()?)
    }

    pub fn get(&mut self, client: ClientId) -> &mut Account {
        self.find(client).expect("a client has an account")
    }

    /// What its external memory leaves of its limit.
    pub fn limit(&self, client: ClientId) -> Option<u64> {
        let account = self.0.get(client.index()?)?;
        Some(account.limit?.saturating_sub(account.external))
    }

    /// That of all clients.
    pub fn external(&self) -> u64 {
        self.0.iter().map(|account| account.external).sum()
    }

    /// Counts a request that found no room at first.
    pub fn count_retry(&mut self, client: ClientId) {
        self.find(client).into_iter().for_each(|account| account.retries += 1);
    }

    /// The quota of an arena that has not had its share yet.
    pub fn first_quota(&self, client: ClientId) -> i64 {
        self.limit(client).map_or(i64::MAX, |_| i64::MIN)
    }
}
