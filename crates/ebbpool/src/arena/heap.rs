//! The memory of one arena: a TLSF for each size class, fast bins for the small class, and aliases.

use rustc_hash::FxHashMap;

use super::aliases::{AliasSlice, Aliases};
use super::labels::Label;
use crate::base::Range;
use crate::policy::{Class, ClassLimits, Request};
use crate::resource::Block;
use crate::stream::Fences;
use crate::tlsf::{FastBins, FreeRange, MIN_ALIGN, Tlsf};
use crate::tuning::{FAST_BIN_BYTES, FRAGMENT_BYTES};

// A block's index is its node, or its number among the blocks in aliases, with these flags.
const IN_ALIAS: u32 = 1 << 31;
const LARGE: u32 = 1 << 30;
/// Of the large class, and shorter than `ClassLimits::short` was.
const SHORT: u32 = 1 << 29;
/// It has a label, which its free must remove.
const LABELLED: u32 = 1 << 28;
const NUMBER: u32 = LABELLED - 1;

/// The class that a live block was given.
#[inline(always)]
pub(crate) fn class_of(block: &Block) -> Class {
    if block.index & LARGE == 0 { Class::Small } else { Class::Large }
}

fn ranges_of(index: u32, tlsfs: &[Tlsf; 2], aliases: &Aliases) -> Vec<Range> {
    let (tlsf, number) = (&tlsfs[usize::from(index & LARGE != 0)], index & NUMBER);
    let nodes = if index & IN_ALIAS == 0 { &[number] } else { aliases.nodes(number) };
    nodes.iter().map(|&node| tlsf.range(node)).collect()
}

/// The page size of every known device. Another would only cost a repeated workload a little growth.
const PAGE: u64 = 2 << 20;

/// A live block's index and address.
pub(crate) type Placed = (u32, u64);

#[repr(C)]
pub(crate) struct Heap {
    limits: ClassLimits,
    short_blocks: u64,
    /// The end of the last page that small blocks have reached since nothing was live.
    reached: u64,
    tlsfs: [Tlsf; 2],
    fast_bins: FastBins,
    aliases: Aliases,
    listing: Vec<FreeRange>,
    /// By the block's index.
    labels: FxHashMap<u32, Label>,
}

impl Heap {
    pub fn new() -> Self {
        Self {
            limits: ClassLimits::PLAIN,
            short_blocks: 0,
            reached: 0,
            tlsfs: [Tlsf::new(), Tlsf::new()],
            fast_bins: FastBins::new(),
            aliases: Aliases::default(),
            listing: Vec::new(),
            labels: FxHashMap::default(),
        }
    }

    pub fn set_limits(&mut self, limits: ClassLimits) {
        self.limits = limits;
    }

    /// How many live blocks of the large class are short.
    pub fn short_blocks(&self) -> u64 {
        self.short_blocks
    }

    /// `request`, with the class that it has here and now.
    #[inline(always)]
    pub fn classify(&self, request: Request) -> Request {
        let ClassLimits { small, short, short_blocks } = self.limits;
        // The first test is implied, and lets the compiler drop the rest from the path of a fast bin.
        let is_small = request.size < FAST_BIN_BYTES
            || request.size < if self.short_blocks < short_blocks { small } else { short };
        Request { class: if is_small { Class::Small } else { Class::Large }, ..request }
    }

    /// Counts a new block, and returns its index.
    #[inline(always)]
    pub fn count_block(&mut self, index: u32, request: Request) -> u32 {
        let is_short = request.class == Class::Large && request.size < self.limits.short;
        self.short_blocks += u64::from(is_short);
        index | if request.class == Class::Large { LARGE } else { 0 } | if is_short { SHORT } else { 0 }
    }

    /// The TLSF, with all that has been freed merged. Only the fast path may go round this.
    pub fn tlsf(&mut self, class: Class) -> &mut Tlsf {
        if class == Class::Small {
            self.consolidate();
        }
        &mut self.tlsfs[class as usize]
    }

    /// With nothing live, later blocks land as they would in a new heap of the same ranges.
    #[inline(always)]
    pub fn restart(&mut self) {
        self.reached = 0;
        self.consolidate();
    }

    #[inline(always)]
    fn consolidate(&mut self) {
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
        if request.size >= FAST_BIN_BYTES {
            if request.class == Class::Large {
                return large.take(request.len);
            }
        } else if let Some(placed) = self.fast_bins.take(small, request.size) {
            return Some(placed);
        }
        // Where a smaller pool would have run out and so consolidated, this one does too. Then blocks land alike in both.
        small.take_if(request.len, |top| {
            let is_allowed = top + request.len <= self.reached || self.fast_bins.is_empty();
            if is_allowed {
                self.reached = self.reached.max((top + request.len).next_multiple_of(PAGE));
            }
            is_allowed
        })
    }

    #[inline(always)]
    pub fn take(&mut self, request: Request) -> Option<Placed> {
        let quick = if request.align == MIN_ALIGN { self.take_quickly(request) } else { None };
        quick.or_else(|| self.take_consolidated(request))
    }

    #[inline(never)]
    fn take_consolidated(&mut self, request: Request) -> Option<Placed> {
        let placed = self.tlsf(request.class).take_aligned(request.len, request.align)?;
        Some(self.reach(placed, request.len, request.class))
    }

    fn reach(&mut self, placed: Placed, len: u64, class: Class) -> Placed {
        if class == Class::Small {
            self.reached = self.reached.max((placed.1 + len).next_multiple_of(PAGE));
        }
        placed
    }

    #[inline(always)]
    pub fn free(&mut self, block: &Block) {
        if block.index & (IN_ALIAS | LABELLED) != 0 {
            self.free_slowly(block.index, class_of(block));
        } else if block.size < FAST_BIN_BYTES {
            return self.fast_bins.put(&mut self.tlsfs[Class::Small as usize], block.index, block.size);
        } else {
            self.tlsfs[class_of(block) as usize].free(block.index & NUMBER);
        }
        self.short_blocks -= u64::from(block.index & SHORT != 0);
    }

    #[cold]
    #[inline(never)]
    fn free_slowly(&mut self, index: u32, class: Class) {
        self.labels.remove(&index);
        if index & IN_ALIAS == 0 {
            return self.tlsfs[class as usize].free(index & NUMBER);
        }
        self.aliases.finish(index & NUMBER, |node| self.tlsfs[class as usize].free(node));
    }

    /// Places `request` in an alias that is already mapped.
    pub fn take_in_alias(&mut self, request: Request) -> Option<Placed> {
        if self.aliases.is_empty() {
            return None;
        }
        self.tlsfs[request.class as usize].list_free(FRAGMENT_BYTES, &mut self.listing);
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
        let placed = (tlsf.claim(&self.listing, range), range.at);
        self.reach(placed, range.len(), class)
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
    pub fn primary_ranges(&self, block: &Block) -> Vec<Range> {
        ranges_of(block.index, &self.tlsfs, &self.aliases)
    }

    pub fn label(&self, block: &Block) -> Option<Label> {
        self.labels.get(&block.index).copied()
    }

    pub fn set_label(&mut self, block: &mut Block, label: Label) {
        block.index |= LABELLED;
        self.labels.insert(block.index, label);
    }

    /// Calls `visit` with the primary ranges of each live block that has a label.
    pub fn for_each_label(&mut self, mut visit: impl FnMut(&[Range], &mut Label)) {
        self.labels.iter_mut().for_each(|(&index, label)| visit(&ranges_of(index, &self.tlsfs, &self.aliases), label));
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
    pub fn may_empty(&mut self, block: &Block, page: u64) -> bool {
        block.index & IN_ALIAS != 0 || self.tlsf(class_of(block)).would_open(block.index & NUMBER, page)
    }

    /// Gives up the ranges of a live block, whose last users are behind `fences`.
    pub fn remove_live(&mut self, block: &Block, fences: &Fences, mut given: impl FnMut(Range)) {
        let (tlsf, number) = (&mut self.tlsfs[class_of(block) as usize], block.index & NUMBER);
        self.short_blocks -= u64::from(block.index & SHORT != 0);
        self.labels.remove(&block.index);
        if block.index & IN_ALIAS == 0 {
            return given(tlsf.remove_live(number));
        }
        self.aliases.finish(number, |node| given(tlsf.remove_live(node))).fences().add(fences);
    }

    /// Checks both TLSFs, and returns all their ranges, free or not. It leaves the fast bins as they are.
    pub fn check(&self) -> impl Iterator<Item = Range> {
        self.tlsfs.iter().flat_map(|tlsf| tlsf.free_ranges(0).map(Range::from).chain(tlsf.check()))
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        let tlsfs: usize = self.tlsfs.iter().map(Tlsf::bookkeeping_bytes).sum();
        let labels = self.labels.capacity() * size_of::<(u32, Label)>();
        tlsfs + labels + self.aliases.bookkeeping_bytes() + self.listing.capacity() * size_of::<FreeRange>()
    }
}
