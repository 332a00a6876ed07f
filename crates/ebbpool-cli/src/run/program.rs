//! What `ebbpool run` starts: a script or a module in a Python, or a command as a shell would.

use std::env;
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::run::python::PythonPackage;

/// With these options Python does not load the `sitecustomize` on PYTHONPATH.
const ISOLATING: [char; 3] = ['E', 'I', 'S'];

pub struct Program {
    file: PathBuf,
    /// What it gets as its own name.
    name: OsString,
    arguments: Vec<OsString>,
    is_python: bool,
}

impl Program {
    pub fn file(&self) -> &Path {
        &self.file
    }

    pub fn arguments(&self) -> &[OsString] {
        &self.arguments
    }

    /// If not, it may still start a Python, as `mpirun` or a shell script does.
    pub fn is_python(&self) -> bool {
        self.is_python
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.file);
        command.arg0(&self.name).args(&self.arguments);
        command
    }
}

/// Fails if `words` name nothing to run, or a Python that the `package` cannot reach.
pub fn find(words: &[OsString], package: Option<&PythonPackage>) -> Result<Program, String> {
    let Some((name, rest)) = words.split_first().filter(|_| words != ["-m"]) else {
        return Err("give a script, -m and a module, or a command".into());
    };
    let (path, is_option) = (Path::new(name), name.as_bytes().starts_with(b"-"));
    let is_for_python = name == "-" || name.as_bytes().starts_with(b"-m");
    // With no package there is no Python of ours, so a script that names its own gets that.
    let runs_itself = || package.is_none() && is_executable(path) && !interpreter(path).is_empty();
    if is_for_python || (is_script(path) && !runs_itself()) {
        let file = package
            .map_or_else(|| locate("python3".as_ref(), None).map(|(file, _)| file), |it| Ok(it.interpreter.clone()))?;
        let separator = (is_option && !is_for_python).then(|| "--".into());
        let arguments = separator.into_iter().chain(words.iter().cloned()).collect();
        return Ok(Program { name: file.clone().into(), file, arguments, is_python: true });
    }
    if is_option && !path.exists() {
        return Err(format!("there is no option {}: see `ebbpool run --help`", path.display()));
    }

    let (file, shown) = locate(path, package)?;
    let interpreter = interpreter(&file);
    let given = [file.as_os_str()].into_iter().chain(rest.iter().map(AsRef::as_ref));
    let line: Vec<_> = interpreter.iter().cloned().chain(given.map(|word| word.to_string_lossy().into())).collect();
    let python = line.iter().position(|word| is_python(word));
    if let Some(python) = python.filter(|_| package.is_some())
        && let Some(option) = isolating_option(&line[python + 1..])
    {
        let advice = if python < interpreter.len() {
            format!("use `ebbpool run {} {}`", line[python], file.display())
        } else {
            "leave the option out".into()
        };
        let name = path.display();
        return Err(format!(
            "{name} would not be on the pool, as Python's option -{option} hides ebbpool from it: {advice}"
        ));
    }
    let is_python = python.is_some_and(|python| python <= interpreter.len());
    Ok(Program { file, name: shown.into(), arguments: rest.into(), is_python })
}

pub fn has_python_suffix(path: &Path) -> bool {
    path.extension().is_some_and(|suffix| ["py", "pyc", "pyw", "pyz"].map(OsStr::new).contains(&suffix))
}

fn is_script(path: &Path) -> bool {
    let Ok(found) = path.metadata() else { return false };
    if found.is_dir() {
        // A mere directory called `pytest` does not hide the command.
        return ["__main__.py", "__main__.pyc"].iter().any(|main| path.join(main).exists());
    }
    if has_python_suffix(path) || !found.is_file() {
        return true;
    }
    let words = interpreter(path);
    let Some(first) = words.first() else {
        // A program may be executable and not readable.
        return start_of(path).is_some_and(|start| !start.starts_with(b"\x7fELF"));
    };
    // Such as `venv/bin/torchrun`, which belongs to a certain Python. With `env`, any will do.
    let is_command = has_slash(path) && is_executable(path) && is_python(first);
    words.iter().any(|word| is_python(word)) && !is_command
}

/// The command's file, and the name that it gets as its first argument.
fn locate(name: &Path, package: Option<&PythonPackage>) -> Result<(PathBuf, PathBuf), String> {
    let here = Path::new(".");
    if !has_slash(name) {
        let path = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
        // An empty entry is the current directory, and a file with no slash would be looked up again.
        let folders = env::split_paths(&path).map(|folder| if folder == Path::new("") { here.into() } else { folder });
        if let Some(file) = folders.map(|folder| folder.join(name)).find(|file| is_executable(file)) {
            return Ok((file, name.into()));
        }
        // The first is for an environment that is not active. Python finds its own by that first argument.
        let others = package.map(|package| package.commands.as_path()).into_iter().chain([here]);
        if let Some(file) = others.map(|folder| folder.join(name)).find(|file| is_executable(file)) {
            return Ok((file.clone(), file));
        }
    } else if is_executable(name) {
        return Ok((name.into(), name.into()));
    }
    Err(match (name.metadata(), name.display()) {
        (Err(_), name) => format!("there is no script or command '{name}'"),
        (Ok(found), name) if found.is_dir() => format!("'{name}' is a directory with no __main__.py"),
        (Ok(_), name) => format!("'{name}' is not a Python script, and is not executable"),
    })
}

fn has_slash(path: &Path) -> bool {
    path.as_os_str().as_bytes().contains(&b'/')
}

fn is_executable(path: &Path) -> bool {
    // SAFETY: the name is a C string.
    let is_allowed = |name: CString| unsafe { libc::access(name.as_ptr(), libc::X_OK) } == 0;
    path.is_file() && CString::new(path.as_os_str().as_bytes()).is_ok_and(is_allowed)
}

/// The words of the `#!` line, if there is one.
fn interpreter(file: &Path) -> Vec<String> {
    let start = start_of(file).unwrap_or_default();
    let start = String::from_utf8_lossy(&start);
    // Where a path is too long for `#!`, or has a space, installers write two lines for the shell.
    let through_the_shell = || {
        let line = start.strip_prefix("#!/bin/sh\n'''exec' ")?.lines().next()?;
        shlex::split(line.rsplit_once(r#" "$0" "$@""#)?.0)
    };
    let plain = || Some(start.strip_prefix("#!")?.lines().next()?.split_whitespace().map(Into::into).collect());
    through_the_shell().or_else(plain).unwrap_or_default()
}

fn start_of(file: &Path) -> Option<Vec<u8>> {
    let mut start = Vec::new();
    File::open(file).ok()?.take(8192).read_to_end(&mut start).ok().map(|_| start)
}

/// Such as `/usr/bin/python3.13t`.
fn is_python(word: &str) -> bool {
    let name = word.rsplit('/').next().unwrap_or(word).trim_end_matches(['d', 'm', 't']);
    matches!(name.trim_end_matches(|mark: char| mark.is_ascii_digit() || mark == '.'), "python" | "pypy")
}

/// It looks only at Python's own `arguments`, which end at the script, `-c` or `-m`.
fn isolating_option(arguments: &[String]) -> Option<char> {
    let mut words = arguments.iter();
    while let Some(word) = words.next() {
        if word == "--check-hash-based-pycs" {
            words.next();
            continue;
        }
        let letters = word.strip_prefix('-').filter(|letters| letters.starts_with(char::is_alphanumeric))?;
        let (switches, with_value) = letters.split_at(letters.find(['c', 'm', 'W', 'X']).unwrap_or(letters.len()));
        let found = switches.chars().find(|letter| ISOLATING.contains(letter));
        if found.is_some() || with_value.starts_with(['c', 'm']) {
            return found;
        }
        if with_value.len() == 1 {
            words.next();
        }
    }
    None
}
