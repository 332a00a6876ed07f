//! Captures and graphs, with the same words on `sim` and `cuda`. Real ones are in the driver's default mode.

use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUgraph, CUgraphExec, CUstreamCaptureMode};
use ebbpool::{Stream, sim};

use super::Rig;

pub enum Graph {
    Sim(sim::Graph),
    Cuda(Template, Executable),
}

pub struct Template(CUgraph);
pub struct Executable(CUgraphExec);

fn enter_context() -> &'static CudaContext {
    static CONTEXT: OnceLock<Arc<CudaContext>> = OnceLock::new();
    let context = CONTEXT.get_or_init(|| CudaContext::new(0).unwrap());
    context.bind_to_thread().unwrap();
    context
}

impl Rig {
    /// Lets all the device's work finish.
    pub fn run_all(&self) {
        self.simulator().map_or_else(|| enter_context().synchronize().unwrap(), sim::Sim::run);
    }

    /// Captures what `work` queues on `stream`. The capture must end valid.
    pub fn capture<T>(&self, stream: &Stream, announced: bool, work: impl FnOnce() -> T) -> (Graph, T) {
        let _announcement = announced.then(|| self.device.announce_capture().unwrap());
        if let Some(sim) = self.simulator() {
            sim.begin_capture(stream).unwrap();
            let result = work();
            assert_eq!(sim.violations().first(), None);
            return (Graph::Sim(sim.end_capture(stream).unwrap()), result);
        }
        enter_context();
        let (raw, mut graph, mut executable) = (stream.as_raw() as sys::CUstream, null_mut(), null_mut());
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamBeginCapture_v2(raw, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL) }
            .result()
            .unwrap();
        // A capture that a panic left open would fail every later case.
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        // SAFETY: the stream is alive, and the pointer is to a local.
        unsafe { sys::cuStreamEndCapture(raw, &mut graph) }.result().expect("the capture is valid");
        // SAFETY: the graph is alive, and the pointer is to a local.
        unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0) }.result().unwrap();
        (Graph::Cuda(Template(graph), Executable(executable)), result.unwrap())
    }
}

impl Graph {
    pub fn launch(&self, stream: &Stream) {
        match self {
            Self::Sim(graph) => graph.launch(stream).unwrap(),
            Self::Cuda(_, executable) => executable.launch(stream),
        }
    }
}

impl Executable {
    pub fn launch(&self, stream: &Stream) {
        // SAFETY: both are alive, and so is the pool of the graph's memory.
        unsafe { sys::cuGraphLaunch(self.0, stream.as_raw() as sys::CUstream) }.result().unwrap();
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is not used again.
        unsafe { sys::cuGraphDestroy(self.0) };
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver lets its launches finish.
        unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}
