//! What a call site is called, and which frames of its stack are the user's own.

use std::path::Path;

use ebbpool_trace::{Details, Frame};

use crate::census::Origin;

/// The one name of all blocks with no stack.
pub const NO_STACK: &str = "(no call stack)";

const CHARACTERS: usize = 240;

/// Parts of the names of native frames and operators that only pass a request on.
const PLUMBING: [&str; 14] = [
    "??",
    "unwind",
    "Traceback",
    "Allocator",
    "::gather_with",
    "c10::",
    "ebbpool_torch::",
    "empty",
    "resize_",
    "StorageImpl",
    "wrap_kernel",
    "redispatch",
    "at::_ops",
    "(anonymous namespace)",
];

/// Python's names for code that is part of its caller's line, or a helper too small to have a name.
const ANONYMOUS: [&str; 5] = ["<lambda>", "<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"];

/// How the names of the folders for installed packages end.
const PACKAGES: &str = "-packages";

pub fn name(details: &Details, origin: Origin) -> String {
    let Origin::Site(site) = origin else { return NO_STACK.into() };
    let frame = &details.frames[telling_frame(details, site) as usize];
    let file = Path::new(&frame.file).file_name().and_then(|name| name.to_str()).unwrap_or(&frame.file);
    let place = backward_step(frame).unwrap_or_else(|| describe(frame, file));
    // The profiler knows only a Python call's function, and not its line, so the operator has to tell sites apart.
    let stack = details.sites[site as usize].iter().map(|&frame| &details.frames[frame as usize]);
    let operators = stack.filter(|inner| is_python(frame) && inner.name.starts_with("aten::"));
    match operators.min_by_key(|operator| is_plumbing(operator)) {
        Some(operator) => format!("{} in {place}", printable(&operator.name)),
        None => place,
    }
}

/// The frame that names the site, and the Python frames outside installed packages.
pub fn own_frames(details: &Details, site: u32) -> Vec<u32> {
    let telling = telling_frame(details, site);
    let is_own = |frame: &Frame| is_python(frame) && !in_torch(frame) && !in_python(frame) && !is_installed(frame);
    let stack = details.sites[site as usize].iter().copied();
    stack.filter(|&frame| frame == telling || is_own(&details.frames[frame as usize])).collect()
}

/// The innermost named Python function outside PyTorch and Python themselves, or else the step of a backward pass, the most telling
/// native frame or operator, or the label.
fn telling_frame(details: &Details, site: u32) -> u32 {
    let is_layer = |frame: &Frame| frame.file.contains("nn/functional") || frame.file.contains("nn/modules");
    // An optimizer's state is its own, although the line that steps it is the program's.
    let is_outside =
        |frame: &Frame| is_python(frame) && !in_python(frame) && (!in_torch(frame) || frame.file.contains("/optim/"));
    let tests: [&dyn Fn(&Frame) -> bool; 6] = [
        &|frame| is_outside(frame) && !ANONYMOUS.contains(&&*frame.name),
        &is_outside,
        &|frame| is_python(frame) && !is_layer(frame),
        &is_python,
        &|frame| backward_step(frame).is_some(),
        &|frame| !is_plumbing(frame),
    ];
    let stack = &details.sites[site as usize];
    let first = |test: &&dyn Fn(&Frame) -> bool| stack.iter().find(|&&frame| test(&details.frames[frame as usize]));
    *tests.iter().find_map(first).unwrap_or(&stack[0])
}

fn is_plumbing(frame: &Frame) -> bool {
    PLUMBING.iter().any(|part| frame.name.contains(part))
}

pub fn is_python(frame: &Frame) -> bool {
    frame.file.ends_with(".py") || frame.file.starts_with('<') && frame.line > 0
}

/// Innermost first.
fn folders(frame: &Frame) -> impl Iterator<Item = &str> {
    frame.file.rsplit(['/', '\\']).skip(1)
}

fn is_installed(frame: &Frame) -> bool {
    folders(frame).any(|folder| folder.ends_with(PACKAGES))
}

/// In Python's own modules.
fn in_python(frame: &Frame) -> bool {
    frame.file.starts_with("<frozen ") || frame.file.contains("/lib/python3") && !is_installed(frame)
}

/// In PyTorch, or in code that its compiler wrote. The profiler drops the start of a package's path, and an environment
/// may be called `torch` too.
fn in_torch(frame: &Frame) -> bool {
    let mut in_package = folders(frame).take_while(|folder| !folder.ends_with(PACKAGES));
    frame.file.starts_with("<eval_with_key>")
        || in_package.any(|folder| folder == "torch" || folder.starts_with("torchinductor_"))
}

/// Autograd has a thread of its own with no Python frames, where each step is a class with a method `apply`.
fn backward_step(frame: &Frame) -> Option<String> {
    let (class, _) = frame.name.strip_prefix("torch::autograd::")?.split_once("::apply(")?;
    Some(match class.trim_start_matches("generated::") {
        "AccumulateGrad" => "gradients (AccumulateGrad)".into(),
        step => format!("backward pass ({})", printable(step)),
    })
}

pub fn describe(frame: &Frame, file: &str) -> String {
    let line = if frame.line > 0 { format!(":{}", frame.line) } else { String::new() };
    // A C++ function's arguments are most of its name.
    let name = frame.name.split_once('(').filter(|(name, _)| name.contains("::") && !name.ends_with(':'));
    let (name, file) = (printable(name.map_or(&frame.name, |(name, _)| name)), printable(file));
    match (name.as_str(), file.as_str()) {
        (_, "" | "??") => name,
        ("", _) => format!("{file}{line}"),
        _ => format!("{name} ({file}{line})"),
    }
}

/// Short, and with escapes for what would move a terminal's cursor or reorder a line.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars().take(CHARACTERS) {
        match character.is_control() || matches!(character, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}') {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown + if text.chars().nth(CHARACTERS).is_some() { "…" } else { "" }
}
