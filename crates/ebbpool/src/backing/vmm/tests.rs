//! The metadata beside that of a simulated device.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;
use crate::base::Error;
use crate::driver::Device;
use crate::policy::offload::Replacement;
use crate::sim::{Call, Outcome, Sim, Usage};
use crate::stream::Stream;
use crate::tuning::{COPY_BATCH_BYTES, HOST_HEADROOM_BYTES, HOST_HEADROOM_DIVISOR};

const PAGE: u64 = 2 << 20;
const GIB: u64 = 1 << 30;

struct Rig {
    sim: Sim,
    vmm: Vmm,
}

/// The primary of a new handle.
fn grow(vmm: &mut Vmm, pages: u64) -> Range {
    let range = vmm.find_room(Zone::Large, pages * PAGE, PAGE).unwrap();
    let mut new = vmm.begin_growth(range, range.len());
    handles::create(&vmm.driver, &mut new).unwrap();
    vmm.commit_growth(new, true);
    range
}

impl Rig {
    fn new(most: u64) -> Self {
        let sim = Sim::new(GIB);
        Self { vmm: Vmm::new(Arc::new(CountedDriver::new(sim.device())), most, false), sim }
    }

    fn grow(&mut self, pages: u64) -> Range {
        grow(&mut self.vmm, pages)
    }

    fn alias(&mut self, sources: &[Range]) -> (AliasId, Range) {
        self.vmm.map_alias(sources, PAGE).unwrap()
    }

    fn unmap(&mut self, (id, alias): (AliasId, Range)) {
        // SAFETY: no work is queued.
        unsafe { self.vmm.unmap_alias(id, alias) }
    }

    /// Releases a handle, and returns the aliases that this broken.
    fn release(&mut self, primary: Range) -> Vec<AliasId> {
        let mut broken = Vec::new();
        let mut old = self.vmm.begin_release(primary, &mut broken);
        // SAFETY: no work is queued.
        let _ = unsafe { handles::release(&self.vmm.driver, &mut old) };
        assert!(self.vmm.commit_release(old));
        broken
    }

    /// Keeps the first page of a handle.
    fn split(&mut self, primary: Range) -> Result<Vec<AliasId>> {
        self.replace(&[Replacement { old: primary, new: vec![(Range::new(primary.at, PAGE), Residence::Device)] }])
    }

    /// Moves whole handles.
    fn move_to(&mut self, residence: Residence, primaries: &[Range]) -> Result<Vec<AliasId>> {
        self.replace(&Vec::from_iter(primaries.iter().map(|&old| Replacement { old, new: vec![(old, residence)] })))
    }

    fn replace(&mut self, all: &[Replacement]) -> Result<Vec<AliasId>> {
        let stream = Stream::new(&self.sim.device()).unwrap();
        // SAFETY: no work is queued.
        unsafe { replace::replace(&mut self.vmm, all, stream.driver_stream()) }
    }

    /// Counts the calls of one kind from now on.
    fn count(&self, kind: Call) -> impl Fn() -> usize + use<> {
        let seen = Arc::new(AtomicUsize::new(0));
        let counter = seen.clone();
        self.sim.intercept(move |call| {
            counter.fetch_add(usize::from(call == kind), Relaxed);
            Outcome::Proceed
        });
        move || seen.load(Relaxed)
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

    /// Checks that the metadata lists exactly what the device has, and that all of it then goes back.
    fn finish(mut self) {
        self.refuse([]);
        self.vmm.retry_queued().unwrap();
        let (vmm, usage) = (&self.vmm, self.sim.usage());
        let shown = vmm.handles.iter().flat_map(|(&primary, of)| of.aliased_at.iter().map(move |&at| (at, primary)));
        let mut shown: Vec<_> = shown.collect();
        shown.sort_unstable();
        assert_eq!(shown, vmm.alias_mappings.iter().map(|(&at, &(primary, _))| (at, primary)).collect::<Vec<_>>());
        assert_eq!((usage.held_bytes, usage.mappings), (vmm.held(), vmm.handles.len() + shown.len()));
        // SAFETY: no work is queued.
        unsafe { self.vmm.clear() };
        assert_eq!((self.sim.usage(), self.sim.violations()), (Usage::default(), Vec::new()));
    }
}

#[test]
fn blocks_and_aliases_each_reserve_twice_the_most_that_can_be_held() {
    for zone in [Zone::Large, Zone::Aliases] {
        let mut rig = Rig::new(GIB);
        let first = rig.vmm.find_room(zone, PAGE, PAGE).unwrap();
        assert_eq!(rig.vmm.room_at(zone, first.at), 2 * GIB);
        rig.finish();
    }
}

#[test]
fn where_addresses_are_scarce_a_region_shrinks_by_quarters_until_it_fits() {
    // The device has just under 2^47 addresses.
    let mut rig = Rig::new(1 << 48);
    let primary = rig.grow(1);
    assert_eq!(rig.vmm.room_at(Zone::Large, primary.end), (1 << 45) - PAGE);
    rig.finish();
}

#[test]
fn an_address_inside_an_alias_leads_to_the_same_byte_at_its_primary_address() {
    let mut rig = Rig::new(GIB);
    let [low, high] = [2, 1].map(|pages| rig.grow(pages));
    let (_, alias) = rig.alias(&[high, low]);
    let sources = rig.vmm.primary_ranges(Range::new(alias.at + 256, PAGE + 512));
    assert_eq!(sources, [Range::new(low.at, 768), Range::new(high.at + 256, PAGE - 256)]);
    assert_eq!(rig.vmm.primary_ranges(low), [low]);
    rig.finish();
}

#[test]
fn an_unmapped_alias_leaves_nothing_in_the_metadata() {
    let mut rig = Rig::new(GIB);
    let primary = rig.grow(1);
    let [gone, _stays] = [(); 2].map(|()| rig.alias(&[primary]));
    rig.unmap(gone);
    assert_eq!(rig.sim.usage().mappings, 2);
    rig.finish();
}

#[test]
fn releasing_a_handle_breaks_just_the_aliases_that_show_it() {
    let mut rig = Rig::new(GIB);
    let [a, b] = [1, 1].map(|pages| rig.grow(pages));
    let [(both, _), (only_a, _), _] = [&[b, a][..], &[a], &[b]].map(|sources| rig.alias(sources));
    assert_eq!(rig.release(a), [both, only_a]);
    rig.finish();
}

#[test]
fn unmapping_a_broken_alias_spares_the_alias_that_took_over_its_addresses() {
    let mut rig = Rig::new(GIB);
    let [a, b] = [1, 1].map(|pages| rig.grow(pages));
    let old = rig.alias(&[a]);
    rig.release(a);
    let (_, new) = rig.alias(&[b]);
    assert_eq!(new, old.1);
    rig.unmap(old);
    assert!(rig.is_mapped(new.at));
    rig.finish();
}

#[test]
fn sharing_with_a_peer_again_makes_no_call() {
    let mut rig = Rig::new(GIB);
    let (primary, peer) = (rig.grow(1), rig.sim.new_peer(GIB));
    let id = peer.device().driver().as_peer();
    rig.vmm.share_with(id).unwrap();
    rig.refuse([(Call::Grant, 0)]);
    rig.vmm.share_with(id).unwrap();
    assert!(rig.sim.can_access(&peer, primary.at));
    rig.finish();
}

#[test]
fn a_refused_release_is_not_damage() {
    let mut rig = Rig::new(GIB);
    let primary = rig.grow(1);
    rig.refuse([(Call::Release, 0)]);
    rig.release(primary);
    assert!(matches!(rig.vmm.retry_queued(), Err(Error::Driver(_))));
    assert_eq!((rig.vmm.held(), rig.vmm.unreleased()), (PAGE, PAGE));
    rig.vmm.repair().unwrap();
    rig.finish();
}

#[test]
fn no_split_starts_while_a_refused_operation_would_hold_up_its_undoing() {
    let mut rig = Rig::new(GIB);
    let [gone, primary] = [1, 2].map(|pages| rig.grow(pages));
    rig.refuse([(Call::Release, 0), (Call::Map, 1)]);
    rig.release(gone);
    assert!(matches!(rig.split(primary), Err(Error::Driver(_))));
    assert!(rig.is_mapped(primary.at));
    rig.finish();
}

/// A handle that a split has unmapped, and that the driver will not map again.
fn needing_repair() -> (Rig, Range) {
    let mut rig = Rig::new(GIB);
    let primary = rig.grow(2);
    rig.refuse([(Call::Map, 1)]);
    assert!(matches!(rig.split(primary), Err(Error::Damaged(_))));
    assert!(!rig.is_mapped(primary.at));
    (rig, primary)
}

#[test]
fn a_repair_succeeds_once_live_memory_is_mapped_even_if_scratch_cannot_go_back() {
    let (mut rig, primary) = needing_repair();
    rig.refuse([(Call::Release, 0)]);
    rig.vmm.repair().unwrap();
    assert!(rig.is_mapped(primary.at));
    assert_eq!(rig.vmm.unreleased(), PAGE);
    rig.finish();
}

#[test]
fn clearing_pages_that_are_beyond_repair_leaves_them_as_they_are() {
    let (mut rig, _) = needing_repair();
    let before = rig.sim.usage();
    // SAFETY: no work is queued.
    unsafe { rig.vmm.clear() };
    assert_eq!(rig.sim.usage(), before);
    rig.finish();
}

#[test]
fn a_peer_is_given_access_only_after_a_repair() {
    let (mut rig, primary) = needing_repair();
    let peer = rig.sim.new_peer(GIB);
    rig.refuse([]);
    rig.vmm.share_with(peer.device().driver().as_peer()).unwrap();
    assert!(rig.sim.can_access(&peer, primary.at));
    rig.finish();
}

#[test]
fn a_split_names_the_aliases_that_showed_the_handle() {
    let mut rig = Rig::new(GIB);
    let [split, other] = [2, 1].map(|pages| rig.grow(pages));
    let [(broken, _), _] = [split, other].map(|source| rig.alias(&[source]));
    assert_eq!(rig.split(split).unwrap(), [broken]);
    rig.finish();
}

#[test]
fn no_handle_is_released_before_the_pools_own_work_is_known_to_be_over() {
    let mut rig = Rig::new(GIB);
    let (primary, stream) = (rig.grow(1), Stream::new(&rig.sim.device()).unwrap());
    rig.refuse([(Call::Synchronize, 0)]);
    rig.vmm.await_later(stream.driver_stream());
    rig.vmm.discard(primary);
    assert!(rig.vmm.retry_queued().is_err() && rig.is_mapped(primary.at));
    rig.refuse([]);
    rig.vmm.retry_queued().unwrap();
    drop(stream);
    rig.finish();
}

#[test]
fn an_address_is_mapped_up_to_the_last_byte_of_a_handle_or_an_alias() {
    let mut rig = Rig::new(GIB);
    let primary = rig.grow(2);
    for Range { at, end } in [primary, rig.alias(&[primary]).1] {
        let mapped = [at, end - 1, end, end + 1].map(|address| rig.vmm.is_mapped(address));
        assert_eq!(mapped, [true, true, false, false]);
    }
    rig.finish();
}

#[test]
fn an_export_covers_the_whole_handles_of_a_range_if_they_are_on_the_device() {
    let mut vmm = Vmm::new(Arc::new(CountedDriver::new(Device::host().unwrap())), GIB, true);
    let [first, second] = [2, 1].map(|pages| grow(&mut vmm, pages));
    let extent = |vmm: &Vmm, end| vmm.exportable_extent(Range { at: first.at + 1, end });
    assert_eq!(extent(&vmm, first.end).unwrap(), first);
    assert_eq!(extent(&vmm, first.end + 1).unwrap(), Range { end: second.end, ..first });
    vmm.spill(Range::new(second.end, PAGE), PAGE).unwrap();
    for error in [extent(&vmm, second.end + 1).err(), vmm.export(second.end).err()] {
        assert!(error.unwrap().to_string().contains("suspended or spilled"));
    }
    // SAFETY: no work is queued.
    unsafe { vmm.clear() };
}

#[test]
fn an_export_that_is_refused_names_the_setting_or_the_device() {
    for (shareable, cause) in [(false, "`shareable` is off"), (true, "this device")] {
        let mut rig = Rig::new(GIB);
        let primary = rig.grow(1);
        rig.vmm.shareable = shareable;
        assert!(rig.vmm.exportable_extent(primary).unwrap_err().to_string().contains(cause));
        rig.finish();
    }
}

#[test]
fn spare_host_handles_of_other_lengths_go_only_to_make_room_for_missing_ones() {
    let mut rig = Rig::new(GIB);
    let spares = [1, 1, 3, 4].map(|pages| host_handles::create(&rig.vmm.driver, pages * PAGE).unwrap());
    rig.vmm.add_spares(spares, true);
    assert_eq!(rig.vmm.missing_host_handles([3 * PAGE].into_iter()), []);
    assert_eq!(rig.sim.usage().host_bytes, 9 * PAGE);
    assert_eq!(rig.vmm.missing_host_handles([3 * PAGE, 2 * PAGE].into_iter()), [2 * PAGE]);
    assert_eq!(rig.sim.usage().host_bytes, 7 * PAGE);
    rig.finish();
}

/// Three handles that are each copied in a batch of their own, and the host memory that they need.
fn three_batches() -> (Rig, [Range; 3], u64) {
    let (mut rig, bytes) = (Rig::new(GIB), 3 * COPY_BATCH_BYTES);
    let primaries = [(); 3].map(|()| rig.grow(COPY_BATCH_BYTES / PAGE));
    (rig, primaries, bytes + bytes / HOST_HEADROOM_DIVISOR + HOST_HEADROOM_BYTES)
}

#[test]
fn a_move_to_the_host_needs_just_its_bytes_and_the_headroom() {
    let (mut rig, primaries, need) = three_batches();
    rig.sim.set_host_memory(need - 1);
    let created = rig.count(Call::Create);
    assert!(matches!(rig.move_to(Residence::Suspended, &primaries), Err(Error::OutOfMemory(_))));
    assert_eq!(created(), 0);
    rig.sim.set_host_memory(need);
    let batch_ends = rig.count(Call::Record);
    rig.move_to(Residence::Suspended, &primaries).unwrap();
    assert_eq!((batch_ends(), rig.vmm.held()), (2, 0));
    rig.finish();
}

#[test]
fn a_move_to_the_host_stops_when_others_take_the_headroom_meanwhile() {
    let (mut rig, primaries, need) = three_batches();
    let sim = rig.sim.clone();
    rig.sim.intercept(move |call| {
        if call == Call::Record {
            sim.set_host_memory(need - HOST_HEADROOM_BYTES);
        }
        Outcome::Proceed
    });
    assert!(matches!(rig.move_to(Residence::Suspended, &primaries), Err(Error::OutOfMemory(_))));
    assert_eq!((rig.vmm.held(), rig.sim.usage().host_bytes), (3 * COPY_BATCH_BYTES, 0));
    rig.finish();
}

#[test]
fn host_pages_are_mapped_only_where_they_are_to_stay() {
    let mut rig = Rig::new(GIB);
    let old = rig.grow(3);
    let new = [0, 1, 2].map(|page| (Range::new(old.at + page * PAGE, PAGE), Residence::Suspended)).into();
    let mapped = rig.count(Call::Map);
    rig.replace(&[Replacement { old, new }]).unwrap();
    assert_eq!(mapped(), 3 + 1, "the one other mapping is of the device's handle");
    rig.finish();
}

#[test]
fn discarded_memory_is_never_copied() {
    let mut rig = Rig::new(GIB);
    let primary = rig.grow(1);
    let copies = rig.count(Call::Submit);
    for residence in [Residence::Discarded, Residence::Device, Residence::Discarded] {
        rig.move_to(residence, &[primary]).unwrap();
    }
    assert_eq!(copies(), 0);
    rig.finish();
}

#[test]
fn a_discard_that_fails_keeps_no_host_memory() {
    let mut rig = Rig::new(GIB);
    let primary = rig.grow(1);
    rig.refuse([(Call::Unmap, 0)]);
    assert!(rig.move_to(Residence::Discarded, &[primary]).is_err());
    assert_eq!(rig.sim.usage().host_bytes, 0);
    rig.finish();
}
