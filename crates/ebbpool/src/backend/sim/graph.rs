//! The public face of simulated captures and graphs.

use std::fmt;

use super::Sim;
use super::captures::Capture;
use crate::error::Result;
use crate::lock::locked;
use crate::lock::sync::Mutex;
use crate::stream::Stream;

/// A captured graph, ready to launch. Once it is dropped and its launches have run, it lets go of its memory.
pub struct Graph {
    sim: Sim,
    /// Taken only by the drop. Locked after the machine.
    captured: Mutex<Option<Capture>>,
}

impl Sim {
    /// Captures the fills and copies of `stream` from now on, and of each stream that [waits](Stream::wait_for) for
    /// one in the capture. A call that would end a real capture is a [`CaptureEnded`](super::Violation::CaptureEnded).
    pub fn begin_capture(&self, stream: &Stream) -> Result<()> {
        stream.check_device(&self.device)?;
        let captures = self.device.captures();
        captures.are_watched().then(|| captures.begin(stream.driver_stream()));
        let begun = locked(&self.driver.machine).begin_capture(stream.as_raw());
        begun.inspect_err(|_| _ = captures.end(stream.as_raw()))
    }

    /// Ends the capture that `stream` began. It must have waited for the work of the others in it.
    pub fn end_capture(&self, stream: &Stream) -> Result<Graph> {
        stream.check_device(&self.device)?;
        let captured = locked(&self.driver.machine).end_capture(stream.as_raw());
        self.device.captures().end(stream.as_raw());
        Ok(Graph { sim: self.clone(), captured: Mutex::new(Some(captured?)) })
    }
}

impl Graph {
    /// Queues its work on `stream`, on whatever is mapped at its addresses now.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        stream.check_device(&self.sim.device)?;
        let mut machine = locked(&self.sim.driver.machine);
        locked(&self.captured).iter_mut().try_for_each(|captured| machine.launch(captured, stream.as_raw()))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let captured = locked(&self.captured).take();
        captured.into_iter().for_each(|captured| locked(&self.sim.driver.machine).destroy_graph(captured));
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").finish_non_exhaustive()
    }
}
