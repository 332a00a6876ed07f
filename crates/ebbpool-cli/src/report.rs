//! `ebbpool report`: the verdict on one log, and its page.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ebbpool_report::Report;
use ebbpool_trace::{DeviceChoice, ReadOptions};

use crate::args::ReportArgs;
use crate::failure::{Failure, Result};
use crate::progress::Progress;
use crate::{input, output};

pub fn run(args: &ReportArgs) -> Result<()> {
    for log in [Some(&args.log), args.against.as_ref()].into_iter().flatten() {
        args.output.as_deref().map(|page| check_destination(page, log)).transpose()?;
    }
    if input::is_stdin(&args.log) && args.against.as_deref().is_some_and(input::is_stdin) {
        return Err(Failure::Input("only one of the two logs can come from standard input".into()));
    }
    let mut options = ReadOptions::default();
    (options.device, options.details) =
        (args.log_device.map_or(DeviceChoice::FailedOrFullest, DeviceChoice::Number), true);
    let trace = input::read_with(&args.log, &options)?;
    let other =
        args.against.as_deref().map(|path| input::read_with(path, &options).map(|other| (path, other))).transpose()?;

    let progress = Progress::endless("replaying");
    let mut report = Report::of_trace(&input::name(&args.log), trace)?;
    if let Some((path, other)) = other {
        report.compare(&input::name(path), &other);
    }
    let page = args.output.as_deref().map(|path| report.page().map(|page| (path, page))).transpose()?;
    drop(progress);

    let written = page.map(|(path, page)| {
        File::create(path).and_then(|mut file| file.write_all(page.as_bytes())).map_err(|error| refuse(path, &error))
    });
    output::print(report.verdict(), args.json)?;
    written.transpose()?;
    match &args.output {
        _ if args.json => {}
        Some(path) => output::remark("note", format_args!("the page is {}", path.display())),
        None => output::remark("note", "add -o report.html for a page that draws it"),
    }
    Ok(())
}

/// Refuses before the work what would fail after it, or would destroy the log.
fn check_destination(page: &Path, log: &Path) -> Result<()> {
    let identity = |path| fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|file| (file.dev(), file.ino()));
    let log = if input::is_stdin(log) { Path::new("/dev/stdin") } else { log };
    let folder = page.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    match () {
        () if identity(page).is_some_and(|page| Some(page) == identity(log)) => Err(refuse(page, &"it is the log")),
        () if page.is_dir() => Err(refuse(page, &io::ErrorKind::IsADirectory)),
        () if !folder.is_dir() => Err(refuse(page, &format_args!("there is no directory {}", folder.display()))),
        () => Ok(()),
    }
}

fn refuse(page: &Path, why: &dyn std::fmt::Display) -> Failure {
    Failure::Input(format!("cannot write the page to {}: {why}", page.display()))
}
