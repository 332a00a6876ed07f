//! All that the command prints. Results go to standard output, and the rest to standard error.
//!
//! `println!` panics when its reader has gone, as after `| head`, so it is not used.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use serde::Serialize;

use crate::failure::{Failure, Result};

/// Prints a command's result, as JSON or as its table.
pub fn print(report: &(impl Serialize + Display), json: bool) -> Result<()> {
    let mut out = io::stdout().lock();
    let written = if json {
        serde_json::to_writer_pretty(&mut out, report).map_err(io::Error::from).and_then(|()| writeln!(out))
    } else {
        write!(out, "{report}")
    };
    match written.and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Failure::Output(error)),
        _ => Ok(()),
    }
}

/// Prints a note, a warning or an error.
pub fn remark(kind: &str, message: impl Display) {
    let _ = writeln!(io::stderr(), "{kind}: {message}");
}

/// A count with its thousands marked.
pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// Another process's `text`, with escapes for what a terminal would act on or not show.
pub fn printable(text: impl Display) -> String {
    let escape =
        |mark: char| if matches!(mark, '"' | '\'') { mark.to_string() } else { mark.escape_debug().to_string() };
    text.to_string().chars().map(escape).collect()
}
