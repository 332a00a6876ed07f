//! Aliases that are out of use, and are unmapped once their fences have passed.

use std::collections::VecDeque;

use crate::arena::{Alias, Arena, StreamRegistry};
use crate::backing::{AliasId, Backing};
use crate::stream::{Fence, OwnerId};
use crate::tuning::{IDLE_ALIAS_SPAN, IDLE_ALIASES, RETIRED_ALIASES};

#[derive(Default)]
pub(crate) struct RetiredAliases(VecDeque<Alias>);

impl RetiredAliases {
    /// Takes `arena`'s idle aliases, oldest first, until at most `keep` are left.
    pub fn take_from(&mut self, arena: &mut Arena, keep: usize, backing: &Backing) {
        let mut fence = None;
        while let Some(mut alias) = arena.heap().aliases().remove_idle(keep, IDLE_ALIAS_SPAN * backing.held()) {
            alias.fences().extend(fence.get_or_insert_with(|| arena.fence()).clone());
            self.0.push_back(alias);
        }
    }

    /// Keeps new blocks out of the aliases that have lost some of their memory.
    pub fn invalidate(&mut self, mut ids: Vec<AliasId>, streams: &StreamRegistry, backing: &Backing) {
        if !ids.is_empty() {
            ids.sort_unstable();
            for mut arena in streams.arenas().each() {
                arena.heap().aliases().invalidate(&ids);
                self.take_from(&mut arena, IDLE_ALIASES, backing);
            }
        }
    }

    /// Stops at the first alias that must still wait, and sends it to the back so that it holds up no other.
    pub fn unmap_passed(&mut self, backing: &mut Backing) {
        while let Some((vmm, mut alias)) = backing.vmm().zip(self.0.pop_front()) {
            if !alias.fences().drop_passed(Fence::poll) {
                return self.0.push_back(alias);
            }
            // SAFETY: it has no block and is in no arena, and its users' fences have passed.
            unsafe { alias.unmap(vmm) };
        }
    }

    pub fn fences(&mut self) -> impl Iterator<Item = &Fence> {
        self.0.iter_mut().flat_map(|alias| alias.fences().iter())
    }

    /// A fence for `owner`'s thread to wait for, if its stream is so far behind that retired aliases pile up.
    pub fn backlog(&mut self, owner: OwnerId) -> Option<Fence> {
        let mut own = self.fences().filter(|fence| fence.owner() == owner && !fence.known_passed());
        own.next().filter(|_| own.count() >= RETIRED_ALIASES).cloned()
    }
}
