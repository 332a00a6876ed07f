//! Runs a kernel and a cuBLAS matrix product on pool buffers, through the `cudarc` crate.
//!
//! ```sh
//! cargo run -p ebbpool --features cudarc --example cudarc
//! ```

use std::error::Error;

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use ebbpool::{Backend, Device, Fencing, Pool, Stream};

/// The side of each matrix. They are stored by columns, and hold small whole numbers, so every sum is exact.
const N: usize = 64;

fn matrix(element: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    (0..N * N).map(|i| element(i % N, i / N)).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::auto(0)?;
    if device.backend() != Backend::Cuda {
        println!("Skipped: this example needs an NVIDIA GPU, and this machine has none.");
        return Ok(());
    }
    // SAFETY: it only tries to load cuBLAS. Without it, cudarc would panic.
    if !unsafe { cudarc::cublas::sys::is_culib_present() } {
        return Err("cuBLAS was not found: put the folder of libcublas.so.13 or .12 on LD_LIBRARY_PATH".into());
    }

    let context = CudaContext::new(0)?;
    let saxpy = context.load_module(Ptx::from_src(include_str!("saxpy.ptx")))?.load_function("saxpy")?;
    let (for_kernels, for_blas) = (context.new_stream()?, context.new_stream()?);
    let blas = CudaBlas::new(for_blas.clone())?;
    let first = Stream::from_cudarc(&device, for_kernels.clone(), Fencing::Lazy)?;
    let second = Stream::from_cudarc(&device, for_blas, Fencing::Lazy)?;

    let pool = Pool::new(&device)?;
    let x_at = |row: usize, column: usize| ((row + 2 * column) % 7) as f32;
    let y_at = |row: usize, column: usize| ((3 * row + column) % 5) as f32;
    let x = pool.from_host(&matrix(x_at), &first)?.into_shared();
    let mut y = pool.from_host(&matrix(y_at), &first)?;
    let mut z = pool.buffer::<f32>(N * N, &second)?;

    let (count, factor) = ((N * N) as u32, 2.0f32);
    let (from, mut to) = (x.arg(&first)?, y.arg_mut(&first)?);
    // SAFETY: the arguments are the kernel's, have `count` elements, and were made for the stream of the launch.
    unsafe {
        let config = LaunchConfig::for_num_elems(count);
        for_kernels.launch_builder(&saxpy).arg(&count).arg(&factor).arg(&from).arg(&mut to).launch(config)?;
    }

    // The second stream waits for the kernel by itself, as that wrote `y`.
    let (n, transa, transb) = (N as i32, CUBLAS_OP_N, CUBLAS_OP_N);
    let config = GemmConfig { transa, transb, m: n, n, k: n, alpha: 1.0f32, lda: n, ldb: n, beta: 0.0, ldc: n };
    // SAFETY: each matrix is `n` by `n`.
    unsafe { blas.gemm(config, &x.arg(&second)?, &y.arg(&second)?, &mut z.arg_mut(&second)?) }?;

    // cuBLAS may still be running. The memory is reused only after the work of both streams.
    drop((x, y));

    let expected = matrix(|row, column| (0..N).map(|i| x_at(row, i) * (2.0 * x_at(i, column) + y_at(i, column))).sum());
    assert!(z.to_vec(&first)? == expected, "the product is wrong");
    println!("z = x (2x + y) is right for {N} by {N} matrices, on {}.", device.name());
    Ok(())
}
