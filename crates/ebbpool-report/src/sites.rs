//! The call sites that the page shows, and what each is called.
//!
//! A trace may have more text than a page can hold. So sites are numbered as they are asked for, the tables' first, until
//! a budget is spent.

use std::path::Path;

use ebbpool_trace::{Details, Frame};
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::census::Live;

/// In JSON.
const BUDGET_BYTES: usize = 1_500_000;
const DEPTH: usize = 64;
const CHARACTERS: usize = 240;

/// Parts of the names of native frames that only pass a request on.
const PLUMBING: [&str; 13] = [
    "??",
    "unwind",
    "Traceback",
    "Allocator",
    "gather",
    "c10::",
    "ebbpool_torch::",
    "empty",
    "StorageImpl",
    "wrap_kernel",
    "redispatch",
    "at::_ops",
    "(anonymous namespace)",
];

#[derive(Serialize)]
pub struct Site {
    name: String,
    frames: Vec<u32>,
}

pub struct Sites<'a> {
    details: &'a Details,
    numbers: FxHashMap<u32, u32>,
    frame_numbers: FxHashMap<u32, u32>,
    spent: usize,
    pub sites: Vec<Site>,
    pub frames: Vec<String>,
}

impl<'a> Sites<'a> {
    pub fn new(details: &'a Details) -> Self {
        let (numbers, frame_numbers, sites, frames) = Default::default();
        Self { details, numbers, frame_numbers, spent: 0, sites, frames }
    }

    /// The page's number for one of the trace's sites.
    pub fn number(&mut self, site: Option<u32>) -> Option<u32> {
        let site = site?;
        if let Some(&number) = self.numbers.get(&site) {
            return Some(number);
        }
        let stack = &self.details.sites[site as usize];
        if self.spent > BUDGET_BYTES || stack.is_empty() {
            return None;
        }
        // A program's own frames are few among the native ones, and say the most.
        let is_shown = |&frame: &u32| stack.len() <= DEPTH || is_python(&self.details.frames[frame as usize]);
        let mut shown: Vec<_> = stack.iter().copied().filter(is_shown).take(DEPTH).collect();
        if shown.is_empty() {
            shown = stack[..DEPTH].to_vec();
        }
        let (name, frames) = (self.name(site), shown.into_iter().map(|frame| self.frame(frame)).collect::<Vec<_>>());
        self.spent += json_len(&name) + 8 * frames.len() + 24;
        self.sites.push(Site { name, frames });
        Some(*self.numbers.entry(site).or_insert(self.sites.len() as u32 - 1))
    }

    /// Whether `block` has no stack because it is from before the recording.
    pub fn is_earlier(&self, block: Live) -> bool {
        block.born <= self.details.earlier
            && block.site.is_some_and(|site| self.details.sites[site as usize].is_empty())
    }

    /// The innermost Python frame outside PyTorch itself, or else the step of a backward pass, the most telling native
    /// frame, or the label.
    pub fn name(&self, site: u32) -> String {
        let stack = || self.details.sites[site as usize].iter().map(|&frame| &self.details.frames[frame as usize]);
        let in_torch = |frame: &Frame| frame.file.contains("/torch/") || frame.file.contains("\\torch\\");
        let is_layer = |frame: &Frame| frame.file.contains("nn/functional") || frame.file.contains("nn/modules");
        let telling = (stack().filter(|frame| is_python(frame)).find(|frame| !in_torch(frame) || is_step(frame)))
            .or_else(|| stack().find(|frame| is_python(frame) && !is_layer(frame)))
            .or_else(|| stack().find(|frame| is_python(frame)));
        if let Some(step) = telling.is_none().then(|| stack().find_map(backward_step)).flatten() {
            return step;
        }
        let telling = telling
            .or_else(|| stack().find(|frame| !PLUMBING.iter().any(|part| frame.name.contains(part))))
            .or_else(|| stack().next());
        telling.map_or("(no call stack)".into(), |frame| {
            let file = Path::new(&frame.file).file_name().and_then(|name| name.to_str()).unwrap_or(&frame.file);
            describe(frame, file)
        })
    }

    fn frame(&mut self, frame: u32) -> u32 {
        *self.frame_numbers.entry(frame).or_insert_with(|| {
            let frame = &self.details.frames[frame as usize];
            let text = describe(frame, &frame.file);
            self.spent += json_len(&text) + 1;
            self.frames.push(text);
            self.frames.len() as u32 - 1
        })
    }
}

fn is_python(frame: &Frame) -> bool {
    frame.file.ends_with(".py") || frame.file.starts_with('<') && frame.line > 0
}

/// An optimizer's state is its own, although the line that steps it is the program's.
fn is_step(frame: &Frame) -> bool {
    frame.file.contains("/optim/")
}

/// Autograd has a thread of its own with no Python frames, where each step is a class with a method `apply`.
fn backward_step(frame: &Frame) -> Option<String> {
    let (class, _) = frame.name.strip_prefix("torch::autograd::")?.split_once("::apply(")?;
    Some(match class.trim_start_matches("generated::") {
        "AccumulateGrad" => "gradients (AccumulateGrad)".into(),
        step => format!("backward pass ({})", shorten(step)),
    })
}

fn describe(frame: &Frame, file: &str) -> String {
    let line = if frame.line > 0 { format!(":{}", frame.line) } else { String::new() };
    // A C++ function's arguments are most of its name.
    let name = frame.name.split_once('(').filter(|(name, _)| name.contains("::") && !name.ends_with(':'));
    let (name, file) = (shorten(name.map_or(&frame.name, |(name, _)| name)), shorten(file));
    match (name.as_str(), file.as_str()) {
        (_, "" | "??") => name,
        ("", _) => format!("{file}{line}"),
        _ => format!("{name} ({file}{line})"),
    }
}

pub fn shorten(text: &str) -> String {
    text.char_indices().nth(CHARACTERS).map_or(text.into(), |(end, _)| format!("{}…", &text[..end]))
}

/// No less than the page spends on `text`.
fn json_len(text: &str) -> usize {
    2 + text.bytes().map(|byte| if matches!(byte, ..b' ' | b'<' | b'"' | b'\\') { 6 } else { 1 }).sum::<usize>()
}
