//! The memory of one arena: a TLSF for each size class, fast bins for the small class, and aliases.

use rustc_hash::FxHashMap;

use super::aliases::{AliasSlice, Aliases};
use crate::base::Range;
use crate::policy::{Class, Request};
use crate::stream::Fences;
use crate::tlsf::{FastBins, FreeRange, MIN_ALIGN, Tlsf};
use crate::tuning::SMALL_BYTES;

/// Set in the index of a block that is in an alias. Any other block's index is its node.
const IN_ALIAS: u32 = 1 << 31;

/// The page size of every known device. Another would only cost a repeated workload a little growth.
const PAGE: u64 = 2 << 20;

/// A live block's index and address.
pub(crate) type Placed = (u32, u64);

pub(crate) struct Heap {
    tlsfs: [Tlsf; 2],
    fast_bins: FastBins,
    aliases: Aliases,
    listing: Vec<FreeRange>,
}

impl Heap {
    pub fn new() -> Self {
        Self {
            tlsfs: [Tlsf::new(), Tlsf::new()],
            fast_bins: FastBins::new(),
            aliases: Aliases::default(),
            listing: Vec::new(),
        }
    }

    /// The TLSF, with all that has been freed merged. Only the fast path may go round this.
    pub fn tlsf(&mut self, class: Class) -> &mut Tlsf {
        if class == Class::Small {
            self.consolidate();
        }
        &mut self.tlsfs[class as usize]
    }

    #[inline(always)]
    pub fn consolidate(&mut self) {
        self.fast_bins.consolidate(&mut self.tlsfs[Class::Small as usize]);
    }

    pub fn aliases(&mut self) -> &mut Aliases {
        &mut self.aliases
    }

    /// The free ranges of both classes that have at least `min` bytes.
    pub fn free_ranges(&mut self, min: u64) -> impl Iterator<Item = Range> {
        self.consolidate();
        self.tlsfs.iter().flat_map(move |tlsf| tlsf.free_ranges(min)).map(Range::from)
    }

    /// As `take`, for a request with no alignment of its own. It may overlook a place that the fast bins hide.
    #[inline(always)]
    pub fn take_quickly(&mut self, request: Request) -> Option<Placed> {
        debug_assert_eq!(request.align, MIN_ALIGN);
        let [small, large] = &mut self.tlsfs;
        if request.class == Class::Large {
            return large.take(request.len);
        }
        if let Some(placed) = self.fast_bins.take(small, request.size) {
            return Some(placed);
        }
        // Where a smaller pool would have run out and so consolidated, this one does too. Then blocks land alike in both.
        let stays_in_page = |at: u64| (at - 1) / PAGE == (at + request.len - 1) / PAGE;
        small.take_if(request.len, |top| self.fast_bins.is_empty() || stays_in_page(top))
    }

    #[inline(always)]
    pub fn take(&mut self, request: Request) -> Option<Placed> {
        let quick = if request.align == MIN_ALIGN { self.take_quickly(request) } else { None };
        quick.or_else(|| self.take_consolidated(request))
    }

    #[inline(never)]
    fn take_consolidated(&mut self, request: Request) -> Option<Placed> {
        self.tlsf(request.class).take_aligned(request.len, request.align)
    }

    /// Frees a block of `size` bytes.
    #[inline(always)]
    pub fn free(&mut self, index: u32, size: u64) {
        match Class::of(size) {
            class if index & IN_ALIAS != 0 => self.free_in_alias(index, class),
            Class::Small => self.fast_bins.put(&mut self.tlsfs[Class::Small as usize], index, size),
            Class::Large => self.tlsfs[Class::Large as usize].free(index),
        }
    }

    #[cold]
    #[inline(never)]
    fn free_in_alias(&mut self, index: u32, class: Class) {
        self.aliases.finish(index & !IN_ALIAS, |node| self.tlsfs[class as usize].free(node));
    }

    /// Places `request` in an alias that is already mapped.
    pub fn take_in_alias(&mut self, request: Request) -> Option<Placed> {
        if self.aliases.is_empty() {
            return None;
        }
        self.tlsfs[request.class as usize].list_free(SMALL_BYTES, &mut self.listing);
        if self.listing.iter().map(|free| free.range.len()).sum::<u64>() < request.len {
            return None;
        }
        let slice = self.aliases.find(&self.listing, request)?;
        Some(self.claim_listed(slice, request.class))
    }

    /// Makes a free range live.
    pub fn claim(&mut self, range: Range, class: Class) -> Placed {
        let tlsf = &mut self.tlsfs[class as usize];
        tlsf.list_free(range.len(), &mut self.listing);
        (tlsf.claim(&self.listing, range), range.at)
    }

    /// Makes a slice live, all of whose pieces are free.
    pub fn claim_slice(&mut self, slice: AliasSlice, class: Class) -> Placed {
        let shortest = self.aliases.pieces(slice).iter().map(|piece| piece.len()).min().unwrap_or(MIN_ALIGN);
        self.tlsfs[class as usize].list_free(shortest, &mut self.listing);
        self.claim_listed(slice, class)
    }

    fn claim_listed(&mut self, slice: AliasSlice, class: Class) -> Placed {
        let (index, address) = self.aliases.claim(slice, class, &mut self.tlsfs[class as usize], &self.listing);
        (index | IN_ALIAS, address)
    }

    /// The primary ranges of a live block.
    pub fn primary_ranges(&self, index: u32, class: Class) -> Vec<Range> {
        let nodes = if index & IN_ALIAS == 0 { &[index] } else { self.aliases.nodes(index & !IN_ALIAS) };
        nodes.iter().map(|&node| self.tlsfs[class as usize].range(node)).collect()
    }

    /// Each live primary range, with the address of its block.
    pub fn live(&mut self) -> impl Iterator<Item = (Range, u64)> {
        self.consolidate();
        Class::ALL.into_iter().flat_map(|class| {
            let (tlsf, in_aliases) =
                (&self.tlsfs[class as usize], self.aliases.all_nodes(class).collect::<FxHashMap<_, _>>());
            tlsf.live_nodes()
                .map(move |node| (tlsf.range(node), *in_aliases.get(&node).unwrap_or(&tlsf.range(node).at)))
        })
    }

    /// Whether freeing a live block could leave a whole page or chunk free.
    pub fn may_empty(&mut self, index: u32, class: Class, page: u64) -> bool {
        index & IN_ALIAS != 0 || self.tlsf(class).would_open(index, page)
    }

    /// Gives up the ranges of a live block, whose last users are behind `fences`.
    pub fn remove_live(&mut self, index: u32, class: Class, fences: &Fences, mut given: impl FnMut(Range)) {
        let tlsf = &mut self.tlsfs[class as usize];
        if index & IN_ALIAS == 0 {
            return given(tlsf.remove_live(index));
        }
        let alias = self.aliases.finish(index & !IN_ALIAS, |node| given(tlsf.remove_live(node)));
        alias.fences().add(fences);
    }

    /// Checks both TLSFs, and returns all their ranges, free or not. It leaves the fast bins as they are.
    pub fn check(&self) -> impl Iterator<Item = Range> {
        self.tlsfs.iter().flat_map(|tlsf| tlsf.free_ranges(0).map(Range::from).chain(tlsf.check()))
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        let tlsfs: usize = self.tlsfs.iter().map(Tlsf::bookkeeping_bytes).sum();
        tlsfs + self.aliases.bookkeeping_bytes() + self.listing.capacity() * size_of::<FreeRange>()
    }
}
