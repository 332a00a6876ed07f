//! Finding the processes that take requests. The kernel lists their sockets, and forgets each with its process.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;

use crate::base::{Error, Result};
use crate::ipc::handle::Address;

const SOCKETS: &str = "/proc/net/unix";

/// The processes that see each other: those of one user that have the same `EBBPOOL_GROUP`.
///
/// Anyone can give a socket any name, so this only narrows the search. Credentials decide who is trusted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Group(u64);

impl Group {
    pub fn of_this_process() -> Self {
        Self::named(std::env::var_os("EBBPOOL_GROUP").unwrap_or_default().as_bytes())
    }

    /// The hash is FNV-1a, as every build must find the same one.
    pub fn named(name: &[u8]) -> Self {
        // SAFETY: it takes no argument.
        let user = unsafe { libc::geteuid() }.to_le_bytes();
        let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Self(user.iter().chain(name).fold(0xcbf2_9ce4_8422_2325, mix))
    }

    pub fn socket_name(self, Address { pid, nonce }: Address) -> String {
        format!("ebbpool-control-{:016x}-{pid}-{nonce:016x}", self.0)
    }

    /// In order of process id.
    pub fn members(self) -> Result<Vec<Address>> {
        let unreadable =
            |error| Error::Unavailable(format!("cannot look for pools, as {SOCKETS} cannot be read: {error}"));
        Ok(self.members_in(&String::from_utf8_lossy(&std::fs::read(SOCKETS).map_err(unreadable)?)))
    }

    /// Each connection has a row with its listener's name too.
    fn members_in(self, table: &str) -> Vec<Address> {
        let start = format!(" @ebbpool-control-{:016x}-", self.0);
        let parse = |row: &str| {
            let (pid, nonce) = row.split_once(&start)?.1.split_once('-')?;
            Some((pid.parse().ok()?, u64::from_str_radix(nonce, 16).ok()?))
        };
        let members: BTreeSet<_> = table.lines().filter_map(parse).collect();
        members.into_iter().map(|(pid, nonce)| Address { pid, nonce }).collect()
    }
}
