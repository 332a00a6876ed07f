//! Runs a kernel of your own on pool memory, launched with the `cudarc` crate.
//!
//! ```sh
//! cargo run -p ebbpool --example kernel
//! ```

use std::error::Error;

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use ebbpool::{Backend, Device, Fencing, Pool, Stream};

/// `y[i] += a * x[i]` for each `i` below `n`. The driver compiles PTX itself, so no CUDA toolkit is needed.
const SAXPY: &str = include_str!("saxpy.ptx");

const N: u32 = 1_000_000;

/// The bytes of the `N` numbers `element(0)`, `element(1)` and so on.
fn vector(element: impl Fn(f32) -> f32) -> Vec<u8> {
    (0..N).flat_map(|i| element(i as f32).to_ne_bytes()).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::auto(0)?;
    if device.backend() != Backend::Cuda {
        println!("This example needs an NVIDIA GPU, and this machine has none.");
        return Ok(());
    }

    let context = CudaContext::new(0)?;
    let saxpy = context.load_module(Ptx::from_src(SAXPY))?.load_function("saxpy")?;
    let cuda_stream = context.new_stream()?;

    // SAFETY: `cuda_stream` is on GPU 0, never captures a graph, and is dropped after `stream`.
    let stream = unsafe { Stream::attach(&device, cuda_stream.cu_stream() as usize, Fencing::Lazy) }?;
    let pool = Pool::new(&device)?;
    let bytes = size_of::<f32>() * N as usize;
    let x = pool.allocate(bytes as u64, &stream)?;
    let y = pool.allocate(bytes as u64, &stream)?;

    // SAFETY: both blocks are live on this stream and hold `N` numbers, and the arguments are the kernel's.
    unsafe {
        stream.write(x.address(), &vector(|i| i))?;
        stream.write(y.address(), &vector(|_| 1.0))?;
        let config = LaunchConfig::for_num_elems(N);
        cuda_stream.launch_builder(&saxpy).arg(&N).arg(&2.0f32).arg(&x.address()).arg(&y.address()).launch(config)?;
    }

    // The kernel may still be running. That is fine: a free takes effect after the work queued before it.
    pool.free(x, &stream)?;

    let mut result = vec![0; bytes];
    // SAFETY: `y` is live on this stream, and as long as `result`.
    unsafe { stream.read(y.address(), &mut result) }?;
    pool.free(y, &stream)?;

    assert!(result == vector(|i| 2.0 * i + 1.0), "the kernel's result is wrong");
    println!("y = 2x + y is right for all {N} elements, on {}.", device.name());
    Ok(())
}
