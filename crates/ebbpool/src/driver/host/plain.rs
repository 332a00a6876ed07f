//! Whole allocations on the host. Every kind is system memory, and counts against the same capacity as handles.
//!
//! No free is ever pending here, so a pool keeps nothing: it holds exactly what is live.

use super::Host;
use crate::base::{Error, Range, Result, locked};
use crate::driver::{DriverPool, Kind, PlainAllocDriver, RawStream, system};

impl PlainAllocDriver for Host {
    fn allocate(&self, _: Kind, len: u64) -> Result<Range> {
        let mut usage = locked(&self.usage);
        if len > self.capacity() - usage.held {
            return Err(Error::device_full("mmap", libc::ENOMEM));
        }
        system::allocate(len).inspect(|_| usage.held += len)
    }

    unsafe fn free(&self, _: Kind, range: Range) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { system::free(range) }.map(|()| locked(&self.usage).held -= range.len())
    }

    fn kernels_reach_system_memory(&self) -> bool {
        true
    }

    fn can_prefetch(&self, _: u64) -> bool {
        false
    }

    fn prefetch(&self, _: Range, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn create_pool(&self) -> Result<DriverPool> {
        let pools = &mut locked(&self.usage).pools;
        let id = pools.last_key_value().map_or(0, |(last, _)| last + 1);
        pools.insert(id, 0);
        Ok(DriverPool(id))
    }

    unsafe fn destroy_pool(&self, pool: &DriverPool) -> Result<()> {
        locked(&self.usage).pools.remove(&pool.0);
        Ok(())
    }

    fn allocate_from(&self, pool: &DriverPool, len: u64, _: RawStream) -> Result<Range> {
        let range = self.allocate(Kind::Device, len)?;
        locked(&self.usage).pools.entry(pool.0).and_modify(|held| *held += len);
        Ok(range)
    }

    unsafe fn free_to(&self, pool: &DriverPool, range: Range, _: RawStream) -> Result<()> {
        // SAFETY: the caller's contract, and work here is over once it is submitted.
        unsafe { self.free(Kind::Device, range) }?;
        locked(&self.usage).pools.entry(pool.0).and_modify(|held| *held -= range.len());
        Ok(())
    }

    fn trim_pool(&self, _: &DriverPool, _: u64) -> Result<()> {
        Ok(())
    }

    fn held_by(&self, pool: &DriverPool) -> Result<u64> {
        Ok(locked(&self.usage).pools[&pool.0])
    }
}
