//! An arena's views, and the blocks that live in them.
//!
//! A view shows scattered handles side by side. A block in a view is a list of pieces, each live in the fit
//! at its home address. A view outlives its blocks: when the same pieces are free again, the same addresses
//! serve again, with no driver call.

use crate::fit::{Fit, FreeRange, NodeId};
use crate::order::{Fence, Fences};
use crate::pages::{ViewId, stitch};
use crate::range::Range;

use super::request::{Class, Request};

pub(super) struct View {
    pub id: ViewId,
    pub range: Range,
    /// The home ranges that it shows, in order.
    segments: Vec<Range>,
    /// Its users other than the arena's stream.
    pub fences: Fences,
    live_bytes: u64,
    last_used: u64,
    /// Some of its memory has been released, so it serves no new block.
    stale: bool,
}

impl View {
    /// The memory that it shows. One handle may be both its first and its last, and no block may reach both
    /// addresses of a byte in it: they are exactly this far apart.
    fn distinct_len(&self) -> u64 {
        let twice = if let [first, .., last] = self.segments[..] { first.overlap(last) } else { None };
        self.range.len() - twice.map_or(0, Range::len)
    }
}

/// Part of a view.
#[derive(Debug, Clone, Copy)]
pub(super) struct Window {
    view: usize,
    offsets: Range,
}

/// A block in a view. Spare ones keep their vectors, so that reuse allocates nothing.
struct Stitched {
    view: usize,
    class: Class,
    range: Range,
    nodes: Vec<NodeId>,
}

#[derive(Default)]
pub(super) struct Views {
    views: Vec<Option<View>>,
    blocks: Vec<Stitched>,
    spare_blocks: Vec<u32>,
    uses: u64,
    pieces: Vec<Range>,
}

impl Views {
    pub fn is_empty(&self) -> bool {
        self.views.is_empty()
    }

    /// Adds a newly mapped view, and returns the window at `offsets` in it.
    pub fn add(&mut self, (id, range): (ViewId, Range), segments: Vec<Range>, offsets: Range) -> Window {
        let view = self.views.iter().position(Option::is_none).unwrap_or(self.views.len());
        self.views.resize_with(self.views.len().max(view + 1), || None);
        self.views[view] =
            Some(View { id, range, segments, fences: Fences::default(), live_bytes: 0, last_used: 0, stale: false });
        Window { view, offsets }
    }

    /// The best place for `request` in the first view that has one, given the `free` home ranges by address.
    pub fn find<F: Copy + Into<Range>>(&self, free: &[F], request: Request) -> Option<Window> {
        let mut roomy =
            self.iter().filter(|(_, view)| !view.stale && view.distinct_len() - view.live_bytes >= request.len);
        let (i, view, room) =
            roomy.find_map(|(i, view)| Some((i, view, stitch::window(&view.segments, free, request.padded())?)))?;
        let at = (view.range.at + room.at).next_multiple_of(request.align) - view.range.at;
        Some(Window { view: i, offsets: Range::new(at, request.len) })
    }

    /// The home ranges under `window`, by address.
    pub fn pieces(&mut self, window: Window) -> &[Range] {
        let view = self.views[window.view].as_ref().expect("a window is in a view");
        self.pieces.clear();
        self.pieces.extend(stitch::pieces(&view.segments, window.offsets));
        self.pieces.sort_unstable();
        &self.pieces
    }

    /// Makes `window` a block, and returns its index and address. Its pieces are all in `listing`.
    pub fn claim(&mut self, window: Window, class: Class, fit: &mut Fit, listing: &[FreeRange]) -> (u32, u64) {
        self.pieces(window);
        let index = self.spare_blocks.pop().unwrap_or_else(|| {
            self.blocks.push(Stitched { view: 0, class, range: Range::new(0, 0), nodes: Vec::new() });
            self.spare_blocks.reserve(self.blocks.len());
            self.blocks.len() as u32 - 1
        });
        let block = &mut self.blocks[index as usize];
        let view = self.views[window.view].as_mut().expect("a window is in a view");
        (block.view, block.class) = (window.view, class);
        block.range = Range::new(view.range.at + window.offsets.at, window.offsets.len());
        block.nodes.extend(self.pieces.iter().map(|&piece| fit.claim(listing, piece)));
        self.uses += 1;
        view.live_bytes += block.range.len();
        view.last_used = self.uses;
        (index, block.range.at)
    }

    /// Ends block `index`, passing on each of its nodes. Returns its view.
    pub fn finish(&mut self, index: u32, each: impl FnMut(NodeId)) -> &mut View {
        let block = &mut self.blocks[index as usize];
        block.nodes.drain(..).for_each(each);
        self.spare_blocks.push(index);
        let view = self.views[block.view].as_mut().expect("a view outlives its blocks");
        view.live_bytes -= block.range.len();
        view
    }

    /// The nodes of block `index`.
    pub fn nodes(&self, index: u32) -> &[NodeId] {
        &self.blocks[index as usize].nodes
    }

    /// Each node of each block in the fit of `class`, with that block's address.
    pub fn all_nodes(&self, class: Class) -> impl Iterator<Item = (NodeId, u64)> {
        let blocks = self.blocks.iter().filter(move |block| block.class == class);
        blocks.flat_map(|block| block.nodes.iter().map(|&node| (node, block.range.at)))
    }

    /// Marks the views among `ids`, which are sorted, as stale.
    pub fn spoil(&mut self, ids: &[ViewId]) {
        self.views.iter_mut().flatten().for_each(|view| view.stale |= ids.binary_search(&view.id).is_ok());
    }

    /// Makes every view wait for `fence` before it is unmapped.
    pub fn wait_for(&mut self, fence: &Fence) {
        for view in self.views.iter_mut().flatten() {
            view.fences.settle(Fence::known_passed);
            view.fences.extend([fence.clone()]);
        }
    }

    /// Removes an idle view: a stale one, or the least recently used if there are more than `count` or `bytes`.
    pub fn evict(&mut self, count: usize, bytes: u64) -> Option<View> {
        let idle = || self.iter().filter(|(_, view)| view.live_bytes == 0);
        let too_many = idle().count() > count || idle().map(|(_, view)| view.range.len()).sum::<u64>() > bytes;
        let first = idle().min_by_key(|(_, view)| (!view.stale, view.last_used));
        let (oldest, _) = first.filter(|(_, view)| too_many || view.stale)?;
        let view = self.views[oldest].take();
        while let Some(None) = self.views.last() {
            self.views.pop();
        }
        view
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        let views = self.iter().map(|(_, view)| size_of::<View>() + view.segments.capacity() * size_of::<Range>());
        let blocks =
            self.blocks.iter().map(|block| size_of::<Stitched>() + block.nodes.capacity() * size_of::<NodeId>());
        views.chain(blocks).sum()
    }

    fn iter(&self) -> impl Iterator<Item = (usize, &View)> {
        self.views.iter().enumerate().filter_map(|(i, view)| Some((i, view.as_ref()?)))
    }
}
