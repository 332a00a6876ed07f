//! The simulated driver's calls for whole allocations and for its own pools.
//!
//! A pool's allocation and its free each count as a write, so all use must be ordered between the two.

use super::Call;
use super::allocations::{Owner, rounded};
use super::driver::{SimDriver, full};
use super::machine::Machine;
use super::memory::HOST_MEMORY;
use crate::base::{Range, Result, locked};
use crate::driver::{DriverPool, Kind, PlainAllocDriver, RawStream};

const NOT_SIMULATED: &str = "a driver's pool is used in a capture, which is not simulated";

/// Makes a new allocation, if `owner`'s kind of memory has room for it.
fn take(driver: &SimDriver, machine: &mut Machine, owner: Owner, len: u64) -> Option<u64> {
    let room = match owner {
        Owner::Caller(Kind::Pinned | Kind::System) => machine.memory.host_room(),
        Owner::Caller(Kind::Managed) => (driver.capacity + HOST_MEMORY).saturating_sub(machine.memory.held),
        Owner::Caller(Kind::Device) | Owner::Pool(_) => driver.capacity.saturating_sub(machine.memory.held),
    };
    (rounded(len) <= room).then(|| machine.memory.allocate(owner, rounded(len))).flatten()
}

/// Finds `len` bytes for `stream`: those of a free that it follows, or new ones, or what all the frees leave.
fn take_from(driver: &SimDriver, machine: &mut Machine, pool: usize, len: u64, stream: u64) -> Option<u64> {
    let kept = machine.memory.allocations.kept_by(pool);
    let mut same_size = kept.iter().filter(|(range, _)| range.len() == rounded(len));
    if let Some((range, _)) = same_size.find(|(_, freed)| machine.queues.follows(stream, freed.point)) {
        machine.memory.allocations.by_address.entry(range.at).and_modify(|reused| reused.freed = None);
        return Some(range.at);
    }
    if let Some(at) = take(driver, machine, Owner::Pool(pool), len) {
        return Some(at);
    }
    let kept_bytes: u64 = kept.iter().map(|(range, _)| range.len()).sum();
    if rounded(len) > driver.capacity.saturating_sub(machine.memory.held - kept_bytes) {
        return None;
    }
    for (range, freed) in kept {
        machine.queues.wait(stream, &freed);
        machine.release(range.at);
    }
    take(driver, machine, Owner::Pool(pool), len)
}

impl PlainAllocDriver for SimDriver {
    fn allocate(&self, kind: Kind, len: u64) -> Result<Range> {
        let mut machine = self.enter(Call::Allocate)?;
        machine.check_len(len)?;
        take(self, &mut machine, Owner::Caller(kind), len).map(|at| Range::new(at, len)).ok_or_else(full)
    }

    unsafe fn free(&self, kind: Kind, range: Range) -> Result<()> {
        let mut machine = self.enter(Call::Free)?;
        if machine.memory.allocations.exactly(range, Owner::Caller(kind)).is_none() {
            return Err(machine.refuse("not one whole allocation of that kind"));
        }
        if kind != Kind::System {
            machine.forbid_captures("a free waits for the whole device")?;
            machine.drain()?;
        }
        machine.free(range.at);
        Ok(())
    }

    fn kernels_reach_system_memory(&self) -> bool {
        true
    }

    fn can_prefetch(&self, address: u64) -> bool {
        let machine = locked(&self.machine);
        let found = machine.memory.allocations.containing(address);
        found.is_some_and(|(_, allocation)| allocation.owner == Owner::Caller(Kind::Managed))
    }

    fn prefetch(&self, range: Range, stream: RawStream) -> Result<()> {
        let managed = self.can_prefetch(range.at);
        let mut machine = self.enter(Call::Prefetch)?;
        machine.open_stream(stream.0)?;
        if !managed || machine.memory.allocations.translate(range).is_err() {
            return Err(machine.refuse("a prefetch is not within one managed allocation"));
        }
        Ok(())
    }

    fn create_pool(&self) -> Result<DriverPool> {
        let mut machine = self.enter(Call::CreatePool)?;
        let pool = machine.next_serial() as usize;
        machine.pools.insert(pool);
        Ok(DriverPool(pool))
    }

    unsafe fn destroy_pool(&self, pool: &DriverPool) -> Result<()> {
        let mut machine = self.enter(Call::DestroyPool)?;
        let pool = machine.check_pool(pool)?;
        let kept = machine.memory.allocations.kept_by(pool);
        if kept.iter().map(|(range, _)| range.len()).sum::<u64>() != machine.memory.allocations.held_by(pool) {
            return Err(machine.refuse("the pool has live allocations"));
        }
        kept.into_iter().for_each(|(range, _)| machine.release(range.at));
        machine.pools.remove(&pool);
        Ok(())
    }

    fn allocate_from(&self, pool: &DriverPool, len: u64, stream: RawStream) -> Result<Range> {
        let mut machine = self.enter(Call::Allocate)?;
        machine.check_len(len)?;
        let (pool, stream) = (machine.check_pool(pool)?, machine.running_stream(stream.0, NOT_SIMULATED)?);
        let at = take_from(self, &mut machine, pool, len, stream).ok_or_else(full)?;
        machine.claim(Range::new(at, rounded(len)), stream)?;
        Ok(Range::new(at, len))
    }

    unsafe fn free_to(&self, pool: &DriverPool, range: Range, stream: RawStream) -> Result<()> {
        let mut machine = self.enter(Call::Free)?;
        let (pool, stream) = (machine.check_pool(pool)?, machine.running_stream(stream.0, NOT_SIMULATED)?);
        if machine.memory.allocations.exactly(range, Owner::Pool(pool)).is_none() {
            return Err(machine.refuse("not one whole allocation of that pool"));
        }
        machine.claim(Range::new(range.at, rounded(range.len())), stream)?;
        let freed = machine.queues.record(stream);
        machine.memory.allocations.by_address.entry(range.at).and_modify(|kept| kept.freed = Some(freed));
        Ok(())
    }

    fn trim_pool(&self, pool: &DriverPool, keep: u64) -> Result<()> {
        let mut machine = self.enter(Call::TrimPool)?;
        let pool = machine.check_pool(pool)?;
        let mut held = machine.memory.allocations.held_by(pool);
        for (range, freed) in machine.memory.allocations.kept_by(pool) {
            if held - range.len() >= keep && machine.queues.is_seen(freed.point) {
                held -= range.len();
                machine.release(range.at);
            }
        }
        Ok(())
    }

    fn held_by(&self, pool: &DriverPool) -> Result<u64> {
        let mut machine = self.enter(Call::Memory)?;
        let pool = machine.check_pool(pool)?;
        Ok(machine.memory.allocations.held_by(pool))
    }
}
