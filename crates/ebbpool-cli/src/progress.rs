//! A progress bar on standard error. It is drawn only on a terminal, and cleared when dropped.
//!
//! A bar has no thread of its own, so it costs nothing while a clock is running.

use std::io::Read;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(label: &'static str, total: u64) -> Self {
        let style = ProgressStyle::with_template("{msg:22} [{bar:32}] {percent:>3}%  {elapsed}")
            .expect("the template is valid")
            .progress_chars("=> ");
        let bar = ProgressBar::new(total).with_style(style).with_message(label);
        Self(bar.with_finish(ProgressFinish::AndClear))
    }

    /// For work of unknown length, which is not timed: this one ticks on a thread.
    pub fn endless(label: &'static str) -> Self {
        let style = ProgressStyle::with_template("{msg:22} {spinner}  {elapsed}").expect("the template is valid");
        let bar = ProgressBar::new_spinner().with_style(style).with_message(label);
        bar.enable_steady_tick(Duration::from_millis(200));
        Self(bar.with_finish(ProgressFinish::AndClear))
    }

    pub fn hidden() -> Self {
        Self(ProgressBar::hidden())
    }

    pub fn label(&self, label: String) {
        self.0.set_message(label);
    }

    pub fn advance(&self, steps: u64) {
        self.0.inc(steps);
    }

    /// Advances by the bytes that are read from `input`.
    pub fn counting<R: Read>(&self, input: R) -> impl Read + use<R> {
        self.0.wrap_read(input)
    }
}
