//! Whole allocations on a GPU, and the driver's own pools.

use super::Cuda;
use super::api::{self, PoolProperties};
use crate::base::{Error, Range, Result, locked};
use crate::driver::{DriverPool, Kind, PlainAllocDriver, RawStream, system};

impl PlainAllocDriver for Cuda {
    fn allocate(&self, kind: Kind, len: u64) -> Result<Range> {
        let _relaxed = self.relax();
        // The system would promise more than it has, and end the process when the pages are touched.
        if kind.is_on_host() && len > system::ram() {
            return Err(Error::device_full("mmap", libc::ENOMEM));
        }
        let (mut at, bytes) = (0, len as usize);
        // SAFETY: the pointers are to a local.
        unsafe {
            match kind {
                Kind::Device => call_in_context!(self, cuMemAlloc_v2(&mut at, bytes))?,
                Kind::Managed => {
                    self.require(api::ATTRIBUTE_MANAGED_MEMORY, "managed memory")?;
                    call_in_context!(self, cuMemAllocManaged(&mut at, bytes, api::ATTACH_GLOBAL))?;
                }
                Kind::Pinned => call_in_context!(self, cuMemHostAlloc(&mut at, bytes, api::HOST_PORTABLE_AND_MAPPED))?,
                Kind::System => return system::allocate(len).inspect(|&range| locked(&self.pageable).insert(range)),
            }
        }
        Ok(Range::new(at, len))
    }

    unsafe fn free(&self, kind: Kind, range: Range) -> Result<()> {
        let _relaxed = self.relax();
        // SAFETY: the caller's contract.
        unsafe {
            match kind {
                Kind::Device | Kind::Managed => call_in_context!(self, cuMemFree_v2(range.at)),
                Kind::Pinned => call_in_context!(self, cuMemFreeHost(range.at)),
                Kind::System => {
                    // Unlisted first, as another thread may get these addresses the moment that they are free.
                    locked(&self.pageable).remove(range, drop);
                    system::free(range).inspect_err(|_| locked(&self.pageable).insert(range))
                }
            }
        }
    }

    fn kernels_reach_system_memory(&self) -> bool {
        self.api.supports(self.device, api::ATTRIBUTE_PAGEABLE_ACCESS)
    }

    fn can_prefetch(&self, address: u64) -> bool {
        let mut managed = 0;
        // SAFETY: the pointer is to a local that is at least as wide as the flag. An unknown address is an error.
        let asked =
            unsafe { call_in_context!(self, cuPointerGetAttribute(&mut managed, api::POINTER_IS_MANAGED, address)) };
        asked.is_ok() && managed != 0 && self.api.supports(self.device, api::ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)
    }

    fn prefetch(&self, range: Range, stream: RawStream) -> Result<()> {
        let _relaxed = self.check_legacy(stream).map(|()| self.relax())?;
        // SAFETY: a `RawStream` is alive, and the driver checks the addresses.
        unsafe { call_in_context!(self, cuMemPrefetchAsync(range.at, range.len() as usize, self.device, stream.0)) }
    }

    fn create_pool(&self) -> Result<DriverPool> {
        let _relaxed = self.relax();
        self.require(api::ATTRIBUTE_MEMORY_POOLS, "stream-ordered allocator in its driver")?;
        let (mut pool, mut threshold) = (0, u64::MAX);
        // SAFETY: the pointers are to locals of the driver's types, and nobody else knows of the pool.
        unsafe {
            call_in_context!(self, cuMemPoolCreate(&mut pool, &PoolProperties::on(self.device)))?;
            call_in_context!(self, cuMemPoolSetAttribute(pool, api::POOL_RELEASE_THRESHOLD, &mut threshold))
                .inspect_err(|_| drop(self.destroy_pool(&DriverPool(pool))))?;
        }
        Ok(DriverPool(pool))
    }

    unsafe fn destroy_pool(&self, pool: &DriverPool) -> Result<()> {
        let _relaxed = self.relax();
        // SAFETY: the caller's contract.
        unsafe { call_in_context!(self, cuMemPoolDestroy(pool.0)) }
    }

    fn allocate_from(&self, pool: &DriverPool, len: u64, stream: RawStream) -> Result<Range> {
        let _relaxed = self.check_legacy(stream).map(|()| self.relax())?;
        let mut at = 0;
        // SAFETY: the pointer is to a local, and a `DriverPool` and a `RawStream` are alive.
        unsafe { call_in_context!(self, cuMemAllocFromPoolAsync(&mut at, len as usize, pool.0, stream.0)) }?;
        Ok(Range::new(at, len))
    }

    unsafe fn free_to(&self, _: &DriverPool, range: Range, stream: RawStream) -> Result<()> {
        let _relaxed = self.check_legacy(stream).map(|()| self.relax())?;
        // SAFETY: the caller's contract.
        unsafe { call_in_context!(self, cuMemFreeAsync(range.at, stream.0)) }
    }

    fn trim_pool(&self, pool: &DriverPool, keep: u64) -> Result<()> {
        let _relaxed = self.relax();
        // SAFETY: a `DriverPool` is alive.
        unsafe { call_in_context!(self, cuMemPoolTrimTo(pool.0, keep as usize)) }
    }

    fn held_by(&self, pool: &DriverPool) -> Result<u64> {
        let _relaxed = self.relax();
        let mut held = 0;
        // SAFETY: a `DriverPool` is alive, and the pointer is to a local of this attribute's type.
        unsafe { call_in_context!(self, cuMemPoolGetAttribute(pool.0, api::POOL_RESERVED_NOW, &mut held)) }?;
        Ok(held)
    }
}
