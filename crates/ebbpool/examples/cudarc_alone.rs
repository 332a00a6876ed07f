//! A cudarc program that knows nothing of ebbpool, for `bench/drop-in` to run with and without `ebbpool run`.
//!
//! For each line on standard input it does one round, and prints its microseconds and its result.

use std::error::Error;
use std::time::Instant;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, DriverError, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

const LEN: usize = 1 << 16;

fn main() -> Result<(), Box<dyn Error>> {
    let context = CudaContext::new(0)?;
    // SAFETY: all work is on one stream. A capture cannot wait for the events that cudarc would record.
    unsafe { context.disable_event_tracking() };
    let saxpy = context.load_module(Ptx::from_src(include_str!("saxpy.ptx")))?.load_function("saxpy")?;
    let stream = context.new_stream()?;
    let (ones, mut total) = (stream.clone_htod(&vec![1.0f32; LEN])?, stream.alloc_zeros::<f32>(LEN)?);

    let add = |from: &CudaSlice<f32>, to: &mut CudaSlice<f32>| {
        let (count, factor) = (LEN as u32, 1.0f32);
        // SAFETY: the arguments are the kernel's, and both slices have at least `count` elements.
        unsafe {
            let config = LaunchConfig::for_num_elems(count);
            stream.launch_builder(&saxpy).arg(&count).arg(&factor).arg(from).arg(to).launch(config).map(drop)
        }
    };
    let step = |scale: usize, total: &mut CudaSlice<f32>| -> Result<(), DriverError> {
        let mut temporary = stream.alloc_zeros::<f32>(LEN * scale)?;
        add(&ones, &mut temporary).and_then(|()| add(&temporary, total))
    };

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    step(1, &mut total)?;
    let graph = stream.end_capture(CUgraphInstantiate_flags(0))?.ok_or("the capture has made no graph")?;

    for _ in std::io::stdin().lines() {
        let start = Instant::now();
        stream.memset_zeros(&mut total)?;
        (0..2000).try_for_each(|index| step(1 + index * 7 % 16, &mut total))?;
        (0..10).try_for_each(|_| graph.launch())?;
        let result = stream.clone_dtoh(&total)?;
        stream.synchronize()?;
        println!("{} {}", start.elapsed().as_micros(), result.iter().map(|&one| f64::from(one)).sum::<f64>());
    }
    Ok(())
}
