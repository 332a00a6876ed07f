//! The Python package's part in a run.

use std::collections::BTreeSet;
use std::env;
use std::path::PathBuf;
use std::process::Command;

use ebbpool_run::variables::{self, MODULES, VERSION};

/// What only the Python package knows.
pub struct PythonPackage {
    /// The Python that it is installed in, which runs scripts and modules.
    pub interpreter: PathBuf,
    /// The directory of that Python's commands.
    pub commands: PathBuf,
    /// The directory of the `sitecustomize` that hooks the libraries.
    pub startup: PathBuf,
    /// Each library's name for `--skip`, and its module.
    pub libraries: Vec<(String, String)>,
}

impl PythonPackage {
    pub(super) fn library_names(&self) -> impl Iterator<Item = &str> {
        self.libraries.iter().map(|(name, _)| name.as_str())
    }

    /// Has each Python under `command` hook the libraries that are not `skipped`.
    pub(super) fn hook(&self, command: &mut Command, skipped: &BTreeSet<String>) -> Result<(), String> {
        let present = variables::get("PYTHONPATH");
        // An outer run may be of another installation, whose hooks must not start too.
        let others = present.iter().flat_map(env::split_paths).filter(|entry| !entry.ends_with("ebbpool/_startup"));
        let path = env::join_paths([self.startup.clone()].into_iter().chain(others)).map_err(|_| {
            format!("PYTHONPATH cannot name {}: call ebbpool.install() in the program", self.startup.display())
        })?;
        let hooked = self.libraries.iter().filter(|(name, _)| !skipped.contains(name));
        let modules: Vec<_> = hooked.map(|(_, module)| module.as_str()).collect();
        command.env("PYTHONPATH", path).env(VERSION, env!("CARGO_PKG_VERSION")).env(MODULES, modules.join(","));
        Ok(())
    }
}
