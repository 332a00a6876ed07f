//! The options of `ebbpool run`. The doc comments here are its help text.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use ebbpool::Size;
use ebbpool_run::variables::{self, SKIP};

use crate::run::python::PythonPackage;

#[derive(clap::Args)]
#[command(args_override_self = true)]
#[command(override_usage = "ebbpool run [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGS]...")]
#[command(
    after_help = "The exit status is the program's. It is 3 if the program cannot be started, if its Python lacks \
                        this ebbpool, or if a library that cannot be hooked would escape the limit, the log or the report."
)]
pub struct RunArgs {
    /// The most that each process may hold on a device: 8GiB, or 80%
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| text.parse::<Size>().map(|_| text.to_owned()))]
    pub limit: Option<String>,

    /// Log every allocation and free. A child process adds its id to the name
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(destination))]
    pub log: Option<PathBuf>,

    /// At exit, write a page on where the memory went. A child process adds its id to the name
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(destination))]
    pub report: Option<PathBuf>,

    /// Print each pool's statistics on standard error at exit
    #[arg(long)]
    pub stats: bool,

    /// Serve cudaMalloc and cudaFree too, and not only the stream-ordered calls
    #[arg(long)]
    pub cuda_malloc: bool,

    /// Leave a Python library, such as torch or numba, on its own allocator, or with `driver` do not stand in front of
    /// the CUDA driver. It may be repeated
    #[arg(long, value_name = "LIBRARY")]
    pub skip: Vec<String>,

    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    pub words: Vec<OsString>,
}

fn destination(path: PathBuf) -> Result<PathBuf, String> {
    match path.parent().filter(|folder| *folder != Path::new("")) {
        _ if path.is_dir() => Err("it is a directory".into()),
        Some(folder) if !folder.is_dir() => Err(format!("there is no directory '{}'", folder.display())),
        _ => Ok(path),
    }
}

/// The names in the `--skip` options and in the variable. Each may be a list with commas.
pub fn skipped(options: &[String], package: Option<&PythonPackage>) -> Result<BTreeSet<String>, String> {
    let known: Vec<_> = package.into_iter().flat_map(PythonPackage::library_names).chain(["driver"]).collect();
    let names = |list: &str| -> BTreeSet<String> {
        list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into).collect()
    };
    let check = |names: &BTreeSet<String>| match names.iter().find(|name| !known.contains(&name.as_str())) {
        Some(name) => Err(format!("cannot skip '{name}': choose from {}", known.join(", "))),
        None => Ok(()),
    };
    let chosen = names(&options.join(","));
    let inherited = names(&variables::get(SKIP).unwrap_or_default().to_string_lossy());
    check(&chosen)?;
    // The variable may be meant for the Python package, which alone knows its libraries.
    if package.is_some() {
        check(&inherited).map_err(|why| format!("{SKIP}: {why}"))?;
    }
    Ok(&chosen | &inherited)
}
