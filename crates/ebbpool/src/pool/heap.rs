//! The memory of one arena: a fit for each class of size, shelves for the small class, and views. Knows nothing of streams.

use rustc_hash::FxHashMap;

use crate::fit::{Fit, FreeRange, GRAIN, Shelves};
use crate::order::{Fence, Fences};
use crate::range::Range;

use super::request::{Class, Request, SMALL};
use super::views::{Views, Window};

/// Set in a ticket that is the index of a block in a view, and clear in one that is a node.
const IN_VIEW: u32 = 1 << 31;

/// The page size of every known device. Another would only cost a repeated workload a little growth.
const PAGE: u64 = 2 << 20;

/// A live block's ticket and address.
pub(super) type Placed = (u32, u64);

pub(super) struct Heap {
    fits: [Fit; 2],
    shelves: Shelves,
    pub views: Views,
    listing: Vec<FreeRange>,
}

impl Heap {
    pub fn new() -> Self {
        Self { fits: [Fit::new(), Fit::new()], shelves: Shelves::new(), views: Views::default(), listing: Vec::new() }
    }

    /// The fit, with all that has been freed in it. Only the warm path may go round this.
    pub fn fit(&mut self, class: Class) -> &mut Fit {
        if class == Class::Small {
            self.sweep();
        }
        &mut self.fits[class as usize]
    }

    #[inline(always)]
    pub fn sweep(&mut self) {
        self.shelves.sweep(&mut self.fits[Class::Small as usize]);
    }

    /// The free ranges of both classes that have at least `min` bytes.
    pub fn free_ranges(&mut self, min: u64) -> impl Iterator<Item = Range> {
        self.sweep();
        self.fits.iter().flat_map(move |fit| fit.free_ranges(min)).map(Range::from)
    }

    /// As `take`, for a request with no alignment of its own. It may overlook a place that needs a sweep.
    #[inline(always)]
    pub fn take_quickly(&mut self, request: Request) -> Option<Placed> {
        debug_assert_eq!(request.align, GRAIN);
        let [small, large] = &mut self.fits;
        if request.class == Class::Large {
            return large.take(request.len);
        }
        if let Some(placed) = self.shelves.take(small, request.size) {
            return Some(placed);
        }
        // Where a smaller pool would have missed and so swept, this one sweeps too. Then blocks land alike in both.
        let stays_in_page = |at: u64| (at - 1) / PAGE == (at + request.len - 1) / PAGE;
        small.take_if(request.len, |top| self.shelves.is_empty() || stays_in_page(top))
    }

    #[inline(always)]
    pub fn take(&mut self, request: Request) -> Option<Placed> {
        let quick = if request.align == GRAIN { self.take_quickly(request) } else { None };
        quick.or_else(|| self.take_after_sweep(request))
    }

    #[inline(never)]
    fn take_after_sweep(&mut self, request: Request) -> Option<Placed> {
        self.fit(request.class).take_aligned(request.len, request.align)
    }

    /// Frees a block of `size` bytes.
    #[inline(always)]
    pub fn free(&mut self, ticket: u32, size: u64) {
        match Class::of(size) {
            class if ticket & IN_VIEW != 0 => self.free_in_view(ticket, class),
            Class::Small => self.shelves.put(&mut self.fits[Class::Small as usize], ticket, size),
            Class::Large => self.fits[Class::Large as usize].free(ticket),
        }
    }

    #[cold]
    #[inline(never)]
    fn free_in_view(&mut self, ticket: u32, class: Class) {
        self.views.finish(ticket & !IN_VIEW, |node| self.fits[class as usize].free(node));
    }

    /// Places `request` in a view that is already mapped.
    pub fn take_in_view(&mut self, request: Request) -> Option<Placed> {
        if self.views.is_empty() {
            return None;
        }
        self.fits[request.class as usize].survey(SMALL, &mut self.listing);
        if self.listing.iter().map(|free| free.range.len()).sum::<u64>() < request.len {
            return None;
        }
        let window = self.views.find(&self.listing, request)?;
        Some(self.claim_listed(window, request.class))
    }

    /// Makes a free range live.
    pub fn claim(&mut self, range: Range, class: Class) -> Placed {
        let fit = &mut self.fits[class as usize];
        fit.survey(range.len(), &mut self.listing);
        (fit.claim(&self.listing, range), range.at)
    }

    /// Makes a window live, all of whose pieces are free.
    pub fn claim_window(&mut self, window: Window, class: Class) -> Placed {
        let shortest = self.views.pieces(window).iter().map(|piece| piece.len()).min().unwrap_or(GRAIN);
        self.fits[class as usize].survey(shortest, &mut self.listing);
        self.claim_listed(window, class)
    }

    fn claim_listed(&mut self, window: Window, class: Class) -> Placed {
        let (index, address) = self.views.claim(window, class, &mut self.fits[class as usize], &self.listing);
        (index | IN_VIEW, address)
    }

    /// The home ranges of a live block.
    pub fn homes(&self, ticket: u32, class: Class) -> Vec<Range> {
        let nodes = if ticket & IN_VIEW == 0 { &[ticket] } else { self.views.nodes(ticket & !IN_VIEW) };
        nodes.iter().map(|&node| self.fits[class as usize].range(node)).collect()
    }

    /// Each live home range, with the address of its block.
    pub fn live(&mut self) -> impl Iterator<Item = (Range, u64)> {
        self.sweep();
        Class::ALL.into_iter().flat_map(|class| {
            let (fit, in_views) =
                (&self.fits[class as usize], self.views.all_nodes(class).collect::<FxHashMap<_, _>>());
            fit.live_nodes().map(move |node| (fit.range(node), *in_views.get(&node).unwrap_or(&fit.range(node).at)))
        })
    }

    /// Whether freeing a live block could leave a whole page or chunk free.
    pub fn may_empty(&mut self, ticket: u32, class: Class, page: u64) -> bool {
        ticket & IN_VIEW != 0 || self.fit(class).would_open(ticket, page)
    }

    /// Gives up the ranges of a live block, whose last users are behind `fences`.
    pub fn evict(&mut self, ticket: u32, class: Class, fences: &Fences, mut given: impl FnMut(Range)) {
        let fit = &mut self.fits[class as usize];
        if ticket & IN_VIEW == 0 {
            return given(fit.evict(ticket));
        }
        let view = self.views.finish(ticket & !IN_VIEW, |node| given(fit.evict(node)));
        view.fences.settle(Fence::known_passed);
        view.fences.extend(fences.iter().cloned());
    }

    /// Checks the fits, and returns all their ranges, free or not. It leaves the shelves as they are.
    pub fn check(&self) -> impl Iterator<Item = Range> {
        self.fits.iter().flat_map(|fit| fit.free_ranges(0).map(Range::from).chain(fit.check()))
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        let fits: usize = self.fits.iter().map(Fit::bookkeeping_bytes).sum();
        fits + self.views.bookkeeping_bytes() + self.listing.capacity() * size_of::<FreeRange>()
    }
}
