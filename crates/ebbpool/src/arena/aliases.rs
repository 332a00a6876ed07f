//! An arena's aliases, and the blocks that live in them.
//!
//! An alias shows scattered handles side by side. A block in an alias is a list of pieces, each live in the TLSF
//! at its primary address. An alias outlives its blocks: when the same pieces are free again, the same addresses
//! serve again, with no driver call.

use crate::backing::{AliasId, Vmm};
use crate::base::Range;
use crate::policy::{Class, Request, alias_plan};
use crate::stream::{Fence, Fences};
use crate::tlsf::{FreeRange, NodeId, Tlsf};

pub(crate) struct Alias {
    id: AliasId,
    range: Range,
    /// The primary ranges that it shows, in order.
    sources: Vec<Range>,
    fences: Fences,
    live_bytes: u64,
    last_used: u64,
    /// Some of its memory has been released, so it serves no new block.
    stale: bool,
}

impl Alias {
    /// Its users other than the arena's stream.
    pub fn fences(&mut self) -> &mut Fences {
        &mut self.fences
    }

    /// # Safety
    /// All work on its addresses must be over.
    pub unsafe fn unmap(self, vmm: &mut Vmm) {
        // SAFETY: the caller's contract, and no block can be placed in it after this.
        unsafe { vmm.unmap_alias(self.id, self.range) }
    }

    /// The memory that it shows. One handle may be both its first and its last, and no block may reach both
    /// addresses of a byte in it: they are exactly this far apart.
    fn distinct_len(&self) -> u64 {
        let twice = if let [first, .., last] = self.sources[..] { first.overlap(last) } else { None };
        self.range.len() - twice.map_or(0, Range::len)
    }
}

/// Part of an alias.
#[derive(Debug, Clone, Copy)]
pub(crate) struct AliasSlice {
    alias: usize,
    offsets: Range,
}

/// A block in an alias. Spare ones keep their vectors, so that reuse allocates nothing.
struct AliasBlock {
    alias: usize,
    class: Class,
    range: Range,
    nodes: Vec<NodeId>,
}

#[derive(Default)]
pub(crate) struct Aliases {
    aliases: Vec<Option<Alias>>,
    blocks: Vec<AliasBlock>,
    spare_blocks: Vec<u32>,
    uses: u64,
    pieces: Vec<Range>,
}

impl Aliases {
    pub fn is_empty(&self) -> bool {
        self.aliases.is_empty()
    }

    /// Adds a newly mapped alias, and returns the slice at `offsets` in it.
    pub fn add(&mut self, (id, range): (AliasId, Range), sources: Vec<Range>, offsets: Range) -> AliasSlice {
        let alias = self.aliases.iter().position(Option::is_none).unwrap_or(self.aliases.len());
        self.aliases.resize_with(self.aliases.len().max(alias + 1), || None);
        self.aliases[alias] =
            Some(Alias { id, range, sources, fences: Fences::default(), live_bytes: 0, last_used: 0, stale: false });
        AliasSlice { alias, offsets }
    }

    /// The best place for `request` in the first alias that has one, given the `free` primary ranges by address.
    pub fn find<F: Copy + Into<Range>>(&self, free: &[F], request: Request) -> Option<AliasSlice> {
        let mut roomy =
            self.iter().filter(|(_, alias)| !alias.stale && alias.distinct_len() - alias.live_bytes >= request.len);
        let (i, alias, room) = roomy.find_map(|(i, alias)| {
            Some((i, alias, alias_plan::free_stretch(&alias.sources, free, request.padded())?))
        })?;
        let at = (alias.range.at + room.at).next_multiple_of(request.align) - alias.range.at;
        Some(AliasSlice { alias: i, offsets: Range::new(at, request.len) })
    }

    /// The primary ranges under `slice`, by address.
    pub fn pieces(&mut self, slice: AliasSlice) -> &[Range] {
        let alias = self.aliases[slice.alias].as_ref().expect("a slice is in an alias");
        self.pieces.clear();
        self.pieces.extend(alias_plan::pieces(&alias.sources, slice.offsets));
        self.pieces.sort_unstable();
        &self.pieces
    }

    /// Makes `slice` a block, and returns its index and address. Its pieces are all in `listing`.
    pub fn claim(&mut self, slice: AliasSlice, class: Class, tlsf: &mut Tlsf, listing: &[FreeRange]) -> (u32, u64) {
        self.pieces(slice);
        let index = self.spare_blocks.pop().unwrap_or_else(|| {
            self.blocks.push(AliasBlock { alias: 0, class, range: Range::new(0, 0), nodes: Vec::new() });
            self.spare_blocks.reserve(self.blocks.len());
            self.blocks.len() as u32 - 1
        });
        let block = &mut self.blocks[index as usize];
        let alias = self.aliases[slice.alias].as_mut().expect("a slice is in an alias");
        (block.alias, block.class) = (slice.alias, class);
        block.range = Range::new(alias.range.at + slice.offsets.at, slice.offsets.len());
        block.nodes.extend(self.pieces.iter().map(|&piece| tlsf.claim(listing, piece)));
        self.uses += 1;
        alias.live_bytes += block.range.len();
        alias.last_used = self.uses;
        (index, block.range.at)
    }

    /// Ends block `index`, passing on each of its nodes. Returns its alias.
    pub fn finish(&mut self, index: u32, each: impl FnMut(NodeId)) -> &mut Alias {
        let block = &mut self.blocks[index as usize];
        block.nodes.drain(..).for_each(each);
        self.spare_blocks.push(index);
        let alias = self.aliases[block.alias].as_mut().expect("an alias outlives its blocks");
        alias.live_bytes -= block.range.len();
        alias
    }

    /// The nodes of block `index`.
    pub fn nodes(&self, index: u32) -> &[NodeId] {
        &self.blocks[index as usize].nodes
    }

    /// Each node of each block in the TLSF of `class`, with that block's address.
    pub fn all_nodes(&self, class: Class) -> impl Iterator<Item = (NodeId, u64)> {
        let blocks = self.blocks.iter().filter(move |block| block.class == class);
        blocks.flat_map(|block| block.nodes.iter().map(|&node| (node, block.range.at)))
    }

    /// Marks the aliases among `ids`, which are sorted, as stale.
    pub fn invalidate(&mut self, ids: &[AliasId]) {
        self.aliases.iter_mut().flatten().for_each(|alias| alias.stale |= ids.binary_search(&alias.id).is_ok());
    }

    /// Makes every alias wait for `fence` before it is unmapped.
    pub fn wait_for(&mut self, fence: &Fence) {
        let fences = Fences::from_iter([fence.clone()]);
        self.aliases.iter_mut().flatten().for_each(|alias| alias.fences.add(&fences));
    }

    /// Removes an idle alias: a stale one, or the least recently used if there are more than `count` or `bytes`.
    pub fn remove_idle(&mut self, count: usize, bytes: u64) -> Option<Alias> {
        let idle = || self.iter().filter(|(_, alias)| alias.live_bytes == 0);
        let too_many = idle().count() > count || idle().map(|(_, alias)| alias.range.len()).sum::<u64>() > bytes;
        let first = idle().min_by_key(|(_, alias)| (!alias.stale, alias.last_used));
        let (oldest, _) = first.filter(|(_, alias)| too_many || alias.stale)?;
        let alias = self.aliases[oldest].take();
        while let Some(None) = self.aliases.last() {
            self.aliases.pop();
        }
        alias
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        let aliases = self.iter().map(|(_, alias)| size_of::<Alias>() + alias.sources.capacity() * size_of::<Range>());
        let blocks =
            self.blocks.iter().map(|block| size_of::<AliasBlock>() + block.nodes.capacity() * size_of::<NodeId>());
        aliases.chain(blocks).sum()
    }

    fn iter(&self) -> impl Iterator<Item = (usize, &Alias)> {
        self.aliases.iter().enumerate().filter_map(|(i, alias)| Some((i, alias.as_ref()?)))
    }
}
