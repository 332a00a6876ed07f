//! Loads the kernels and launches them.
//!
//! Whatever might make the driver wait for the device (loading a kernel, a first launch, pinning
//! memory) is done in [`Kernels::load`], because later it would wait behind a closed gate.

use std::ffi::{c_uint, c_void};
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use crate::driver::{Context, Opaque, call};
use crate::gate::{Gate, SpareWords, WORDS};
use crate::{Error, marks};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
const MARK_THREADS: c_uint = 256;
const GATE_TIMEOUT: Duration = Duration::from_secs(20);
/// `CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP`
const PORTABLE_AND_MAPPED: c_uint = 1 | 2;

type Words = [AtomicU64; WORDS];

/// The kernels, loaded into one device's primary context. Any thread may use them.
///
/// Loading and dropping wait for the device, so tests that run side by side should share one.
pub struct Kernels {
    context: Context,
    module: Opaque,
    spin: Opaque,
    marks: Opaque,
    gate: Opaque,
    counters: u64,
    words: *mut c_void,
    words_on_device: u64,
    spare_words: SpareWords,
}

// SAFETY: the driver's objects belong to no thread, and each call makes the context current itself.
unsafe impl Send for Kernels {}
// SAFETY: the driver is thread-safe, the fields never change after `load`, and the words are atomic.
unsafe impl Sync for Kernels {}

impl Kernels {
    /// Loads the kernels on the GPU with this ordinal.
    ///
    /// # Errors
    /// If there is no driver or no such GPU.
    pub fn load(ordinal: u32) -> Result<Self, Error> {
        // Filled in step by step, so that `drop` undoes whatever a failed load has done.
        let mut this = Self {
            context: Context::retain(ordinal)?,
            module: ptr::null_mut(),
            spin: ptr::null_mut(),
            marks: ptr::null_mut(),
            gate: ptr::null_mut(),
            counters: 0,
            words: ptr::null_mut(),
            words_on_device: 0,
            spare_words: SpareWords::all(),
        };
        // SAFETY: the strings end in NUL, the results go to fields of the right types, and the
        // words are zeroed only once their allocation has succeeded.
        this.context.enter(|driver| unsafe {
            call!(driver, cuModuleLoadData(&mut this.module, PTX.as_ptr().cast()))?;
            let module = this.module;
            call!(driver, cuModuleGetFunction(&mut this.spin, module, c"spin".as_ptr()))?;
            call!(driver, cuModuleGetFunction(&mut this.marks, module, c"marks".as_ptr()))?;
            call!(driver, cuModuleGetFunction(&mut this.gate, module, c"gate".as_ptr()))?;
            call!(driver, cuModuleGetGlobal_v2(&mut this.counters, &mut 0, module, c"counters".as_ptr()))?;
            call!(driver, cuMemHostAlloc(&mut this.words, size_of::<Words>(), PORTABLE_AND_MAPPED))?;
            this.words.cast::<Words>().write_bytes(0, 1);
            call!(driver, cuMemHostGetDevicePointer_v2(&mut this.words_on_device, this.words, 0))
        })?;
        // SAFETY: stream 0 always exists. No mark is written, and ticket 0 is open from the start.
        unsafe {
            this.spin(0, 0)?;
            this.mark(0, 0, 0, 0, 0)?;
            this.launch(this.gate, 1, 0, [this.words_on_device, 0, 0])?;
        }
        this.counters()?;
        Ok(this)
    }

    /// Runs `work` with the device's primary context current on this thread. Only for the command's benchmarks.
    #[doc(hidden)]
    pub fn in_context<T>(&self, work: impl FnOnce() -> T) -> Result<T, Error> {
        self.context.enter(|_| Ok(work()))
    }

    /// Queues a kernel that keeps one thread busy for `clocks` GPU clocks.
    ///
    /// # Safety
    /// `stream` is a live stream of this device's primary context.
    pub unsafe fn spin(&self, stream: usize, clocks: u64) -> Result<(), Error> {
        // SAFETY: the caller vouches for the stream, and the kernel touches no memory.
        unsafe { self.launch(self.spin, 1, stream, [clocks]) }
    }

    /// Queues a kernel that spins for `delay_clocks`, and then writes the block's
    /// [`marks`](crate::marks()) for `tag`. It writes nothing outside the block.
    ///
    /// # Safety
    /// As for [`Self::spin`], and the block is the caller's to write when the kernel runs.
    pub unsafe fn mark(
        &self,
        stream: usize,
        address: u64,
        size: u64,
        tag: u64,
        delay_clocks: u64,
    ) -> Result<(), Error> {
        let arguments = [address, size, tag, marks::count(address, size), 1, delay_clocks, 0];
        // SAFETY: the caller vouches for the stream and the block.
        unsafe { self.launch(self.marks, MARK_THREADS, stream, arguments) }
    }

    /// Queues a kernel that adds each wrong byte of the block's marks to [`Self::mismatches`].
    ///
    /// # Safety
    /// As for [`Self::spin`], and the block is mapped when the kernel runs.
    pub unsafe fn check(&self, stream: usize, address: u64, size: u64, tag: u64) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.check_moved(stream, address, address, size, tag) }
    }

    /// As [`Self::check`], for a block that was marked at `origin` and has since been copied.
    ///
    /// # Safety
    /// As for [`Self::check`].
    pub unsafe fn check_moved(
        &self,
        stream: usize,
        origin: u64,
        address: u64,
        size: u64,
        tag: u64,
    ) -> Result<(), Error> {
        let arguments = [origin, size, tag, marks::count(origin, size), 0, 0, address.wrapping_sub(origin)];
        // SAFETY: the caller vouches for the stream and the block.
        unsafe { self.launch(self.marks, MARK_THREADS, stream, arguments) }
    }

    /// Queues a kernel that holds up the stream until the gate is opened or dropped. After 20
    /// seconds it gives up, which [`Self::gate_timeouts`] counts, so that a deadlock ends.
    ///
    /// # Safety
    /// As for [`Self::spin`].
    pub unsafe fn gate(&self, stream: usize) -> Result<Gate<'_>, Error> {
        // SAFETY: `load` allocated and zeroed the words, and they last until `drop`.
        let gate = self.spare_words.close(unsafe { &*self.words.cast::<Words>() })?;
        let word = self.words_on_device + (gate.index * size_of::<AtomicU64>()) as u64;
        // SAFETY: the caller vouches for the stream, and `drop` waits before it frees the word.
        unsafe { self.launch(self.gate, 1, stream, [word, gate.ticket, GATE_TIMEOUT.as_nanos() as u64]) }?;
        Ok(gate)
    }

    /// Waits for the whole device, and returns how many wrong bytes all checks so far have found.
    pub fn mismatches(&self) -> Result<u64, Error> {
        Ok(self.counters()?[0])
    }

    /// Waits for the whole device, and returns how many gates so far gave up before being opened.
    pub fn gate_timeouts(&self) -> Result<u64, Error> {
        Ok(self.counters()?[1])
    }

    fn counters(&self) -> Result<[u64; 2], Error> {
        let mut counters = [0; 2];
        let bytes = size_of_val(&counters);
        // SAFETY: the module's `counters` is two 64-bit words, as is the destination.
        self.context.enter(|driver| unsafe {
            call!(driver, cuCtxSynchronize())?;
            call!(driver, cuMemcpyDtoH_v2(counters.as_mut_ptr().cast(), self.counters, bytes))
        })?;
        Ok(counters)
    }

    /// Launches one thread block.
    ///
    /// # Safety
    /// The stream is live, and `kernel` takes `N` parameters and is safe to run with these.
    unsafe fn launch<const N: usize>(
        &self,
        kernel: Opaque,
        threads: c_uint,
        stream: usize,
        mut arguments: [u64; N],
    ) -> Result<(), Error> {
        let mut pointers = arguments.each_mut().map(|argument| ptr::from_mut(argument).cast::<c_void>());
        let (stream, pointers) = (stream as Opaque, pointers.as_mut_ptr());
        // SAFETY: as the caller promises. The driver copies the arguments before it returns.
        self.context.enter(|driver| unsafe {
            call!(driver, cuLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, 0, stream, pointers, ptr::null_mut()))
        })
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // SAFETY: after the wait no kernel is left to use the words or the module. If the wait
        // fails, both are left to go with the context.
        let _ = self.context.enter(|driver| unsafe {
            call!(driver, cuCtxSynchronize())?;
            if !self.words.is_null() {
                call!(driver, cuMemFreeHost(self.words))?;
            }
            if !self.module.is_null() {
                call!(driver, cuModuleUnload(self.module))?;
            }
            Ok(())
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_driver_or_device_is_an_error() {
        let error = Kernels::load(u32::MAX).err().unwrap();
        assert!(matches!(error, Error::NoDriver(_) | Error::Driver { .. }));
    }

    /// In mapped host memory, where the test can see every byte that a kernel writes.
    #[test]
    #[ignore = "needs a GPU"]
    fn the_gpu_waits_at_a_gate_and_writes_exactly_the_marks() {
        const BYTES: usize = 8 << 20;
        let kernels = Kernels::load(0).unwrap();
        let (mut host, mut base) = (ptr::null_mut(), 0);
        // SAFETY: every block lies within the allocation, which the host touches only while the
        // device is idle or held at a gate. Stream 0 always exists.
        unsafe {
            let allocated = kernels.context.enter(|driver| {
                call!(driver, cuMemHostAlloc(&mut host, BYTES, PORTABLE_AND_MAPPED))?;
                call!(driver, cuMemHostGetDevicePointer_v2(&mut base, host, 0))
            });
            allocated.unwrap();
            let host = host.cast::<u8>();
            let contents = || std::slice::from_raw_parts(host, BYTES).to_vec();
            for (offset, size) in [(0, 1), (5, 7), (256, 13), (256, 5 << 20), (0, BYTES as u64)] {
                host.write_bytes(0, BYTES);
                let (address, mut expected) = (base + offset, vec![0; BYTES]);
                let gate = kernels.gate(0).unwrap();
                kernels.mark(0, address, size, size, 1000).unwrap();
                kernels.check(0, address, size, size).unwrap();
                std::thread::sleep(Duration::from_millis(20));
                assert!(contents() == expected, "the gate did not hold");
                gate.open();
                assert_eq!(kernels.counters().unwrap(), [0, 0]);
                for mark in marks::marks(address, size, size) {
                    let start = (mark.address() - base) as usize;
                    expected[start..][..mark.bytes().len()].copy_from_slice(mark.bytes());
                }
                assert!(contents() == expected, "{size} bytes at offset {offset}");
            }
            host.add(BYTES - 1).write(0);
            kernels.check(0, base, BYTES as u64, BYTES as u64).unwrap();
            assert_eq!(kernels.mismatches().unwrap(), 1);
            kernels.context.enter(|driver| call!(driver, cuMemFreeHost(host.cast()))).unwrap();
        }
    }
}
