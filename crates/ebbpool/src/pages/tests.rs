//! The pages' books beside those of a simulated device.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;
use crate::error::Error;
use crate::sim::{Call, Outcome, Sim, Usage};
use crate::stream::Stream;

const PAGE: u64 = 2 << 20;
const GIB: u64 = 1 << 30;

struct Rig {
    sim: Sim,
    pages: Pages,
}

impl Rig {
    fn new(most: u64) -> Self {
        let sim = Sim::new(GIB);
        Self { pages: Pages::new(Arc::new(Meter::new(sim.device())), most, false), sim }
    }

    /// The home of a new handle.
    fn grow(&mut self, pages: u64) -> Range {
        let home = self.pages.find_room(Zone::Large, pages * PAGE, PAGE).unwrap();
        self.pages.grow(home, home.len()).unwrap();
        home
    }

    fn view(&mut self, homes: &[Range]) -> (ViewId, Range) {
        self.pages.map_view(homes, PAGE).unwrap()
    }

    fn unmap(&mut self, (id, view): (ViewId, Range)) {
        // SAFETY: no work is queued.
        unsafe { self.pages.unmap_view(id, view) }
    }

    /// Releases a handle, and returns the views that this spoiled.
    fn release(&mut self, home: Range) -> Vec<ViewId> {
        let mut spoiled = Vec::new();
        let mut leaving = self.pages.detach(home, &mut spoiled);
        // SAFETY: no work is queued.
        let _ = unsafe { leaving.release(&self.pages.meter) };
        assert_eq!(self.pages.conclude(leaving), None);
        spoiled
    }

    /// Keeps the first page of a handle.
    fn split(&mut self, home: Range) -> Result<Vec<ViewId>> {
        let stream = Stream::new(&self.sim.device()).unwrap();
        // SAFETY: no work is queued.
        unsafe { self.pages.split(home, &[Range::new(home.at, PAGE)], stream.driver_stream()) }
    }

    /// Makes every call of each kind fail, after the given number of them.
    fn refuse<const N: usize>(&self, calls: [(Call, usize); N]) {
        let seen = calls.map(|_| AtomicUsize::new(0));
        self.sim.intercept(move |call| match calls.iter().zip(&seen).find(|((kind, _), _)| *kind == call) {
            Some(((_, spared), seen)) if seen.fetch_add(1, Relaxed) >= *spared => Outcome::Fail,
            _ => Outcome::Proceed,
        });
    }

    fn is_mapped(&self, address: u64) -> bool {
        self.sim.can_access(&self.sim, address)
    }

    /// Checks that the books list exactly what the device has, and that all of it then goes back.
    fn finish(mut self) {
        self.refuse([]);
        self.pages.do_chores().unwrap();
        let (pages, usage) = (&self.pages, self.sim.usage());
        let shown = pages.handles.iter().flat_map(|(&home, of)| of.aliases.iter().map(move |&at| (at, home)));
        let mut shown: Vec<_> = shown.collect();
        shown.sort_unstable();
        assert_eq!(shown, pages.aliases.iter().map(|(&at, &(home, _))| (at, home)).collect::<Vec<_>>());
        assert_eq!((usage.held_bytes, usage.mappings), (pages.held(), pages.handles.len() + shown.len()));
        // SAFETY: no work is queued.
        unsafe { self.pages.clear() };
        assert_eq!((self.sim.usage(), self.sim.violations()), (Usage::default(), Vec::new()));
    }
}

#[test]
fn blocks_and_views_each_reserve_twice_the_most_that_can_be_held() {
    for zone in [Zone::Large, Zone::Views] {
        let mut rig = Rig::new(GIB);
        let first = rig.pages.find_room(zone, PAGE, PAGE).unwrap();
        assert_eq!(rig.pages.room_at(zone, first.at), 2 * GIB);
        rig.finish();
    }
}

#[test]
fn where_addresses_are_scarce_a_region_shrinks_by_quarters_until_it_fits() {
    // The device has just under 2^47 addresses.
    let mut rig = Rig::new(1 << 48);
    let home = rig.grow(1);
    assert_eq!(rig.pages.room_at(Zone::Large, home.end), (1 << 45) - PAGE);
    rig.finish();
}

#[test]
fn an_address_inside_a_view_leads_to_the_same_byte_at_home() {
    let mut rig = Rig::new(GIB);
    let [low, high] = [2, 1].map(|pages| rig.grow(pages));
    let (_, view) = rig.view(&[high, low]);
    let homes = rig.pages.homes_of(Range::new(view.at + 256, PAGE + 512));
    assert_eq!(homes, [Range::new(low.at, 768), Range::new(high.at + 256, PAGE - 256)]);
    assert_eq!(rig.pages.homes_of(low), [low]);
    rig.finish();
}

#[test]
fn an_unmapped_view_leaves_nothing_on_the_books() {
    let mut rig = Rig::new(GIB);
    let home = rig.grow(1);
    let [gone, _stays] = [(); 2].map(|()| rig.view(&[home]));
    rig.unmap(gone);
    assert_eq!(rig.sim.usage().mappings, 2);
    rig.finish();
}

#[test]
fn releasing_a_handle_spoils_just_the_views_that_show_it() {
    let mut rig = Rig::new(GIB);
    let [a, b] = [1, 1].map(|pages| rig.grow(pages));
    let [(both, _), (only_a, _), _] = [&[b, a][..], &[a], &[b]].map(|homes| rig.view(homes));
    assert_eq!(rig.release(a), [both, only_a]);
    rig.finish();
}

#[test]
fn unmapping_a_spoiled_view_spares_the_view_that_took_over_its_addresses() {
    let mut rig = Rig::new(GIB);
    let [a, b] = [1, 1].map(|pages| rig.grow(pages));
    let old = rig.view(&[a]);
    rig.release(a);
    let (_, new) = rig.view(&[b]);
    assert_eq!(new, old.1);
    rig.unmap(old);
    assert!(rig.is_mapped(new.at));
    rig.finish();
}

#[test]
fn sharing_with_a_peer_again_makes_no_call() {
    let mut rig = Rig::new(GIB);
    let (home, peer) = (rig.grow(1), rig.sim.new_peer(GIB));
    let id = peer.device().driver().as_peer();
    rig.pages.share_with(id).unwrap();
    rig.refuse([(Call::Grant, 0)]);
    rig.pages.share_with(id).unwrap();
    assert!(rig.sim.can_access(&peer, home.at));
    rig.finish();
}

#[test]
fn a_refused_release_is_not_damage() {
    let mut rig = Rig::new(GIB);
    let home = rig.grow(1);
    rig.refuse([(Call::Release, 0)]);
    rig.release(home);
    assert!(matches!(rig.pages.do_chores(), Err(Error::Driver(_))));
    assert_eq!((rig.pages.held(), rig.pages.unreleased()), (PAGE, PAGE));
    rig.pages.repair().unwrap();
    rig.finish();
}

#[test]
fn no_split_starts_while_a_refused_chore_would_hold_up_its_undoing() {
    let mut rig = Rig::new(GIB);
    let [gone, home] = [1, 2].map(|pages| rig.grow(pages));
    rig.refuse([(Call::Release, 0), (Call::Map, 1)]);
    rig.release(gone);
    assert!(matches!(rig.split(home), Err(Error::Driver(_))));
    assert!(rig.is_mapped(home.at));
    rig.finish();
}

/// A handle that a split has unmapped, and that the driver will not map again.
fn stranded() -> (Rig, Range) {
    let mut rig = Rig::new(GIB);
    let home = rig.grow(2);
    rig.refuse([(Call::Map, 1)]);
    assert!(matches!(rig.split(home), Err(Error::Damaged(_))));
    assert!(!rig.is_mapped(home.at));
    (rig, home)
}

#[test]
fn a_repair_succeeds_once_live_memory_is_mapped_even_if_scratch_cannot_go_back() {
    let (mut rig, home) = stranded();
    rig.refuse([(Call::Release, 0)]);
    rig.pages.repair().unwrap();
    assert!(rig.is_mapped(home.at));
    assert_eq!(rig.pages.unreleased(), PAGE);
    rig.finish();
}

#[test]
fn clearing_pages_that_are_beyond_repair_leaves_them_as_they_are() {
    let (mut rig, _) = stranded();
    let before = rig.sim.usage();
    // SAFETY: no work is queued.
    unsafe { rig.pages.clear() };
    assert_eq!(rig.sim.usage(), before);
    rig.finish();
}
