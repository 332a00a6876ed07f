//! Refuses a log or a report that would replace a file that the program needs.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use bstr::ByteSlice;
use ebbpool_run::outputs::{is_stream, tagged};

use crate::run::program::{Program, has_python_suffix};

const PAGE_START: &[u8] = b"<!doctype html>";

pub fn check(log: Option<&Path>, report: Option<&Path>, program: &Program) -> Result<(), String> {
    if log.zip(report).is_some_and(|(log, report)| resolved(log) == resolved(report)) {
        return Err("--report and --log name the same file".into());
    }
    let refuse = |what, path: &Path, role| {
        Err(format!("the {what} would overwrite {}, which is {role}: choose another name", path.display()))
    };
    for (what, name) in [("log", log), ("report", report)] {
        for path in name.filter(|name| !is_stream(name)).into_iter().flat_map(existing) {
            role_of(&path, program).map_or(Ok(()), |role| refuse(what, &path, role))?;
        }
    }
    // A command may read files that it does not name. The C library guards a log in the same way.
    match report.filter(|page| !is_stream(page) && page.exists() && !may_be_a_report(page)) {
        Some(page) => refuse("report", page, "not a report"),
        None => Ok(()),
    }
}

/// It need not exist.
fn resolved(path: &Path) -> PathBuf {
    let in_folder = || Some(Path::new(".").join(path.parent()?).canonicalize().ok()?.join(path.file_name()?));
    path.canonicalize().ok().or_else(in_folder).unwrap_or(path.into())
}

/// The files that `name` can stand for, in any process and on any device.
fn existing(name: &Path) -> Vec<PathBuf> {
    let patterns = [name.into(), tagged(name, "{pid}"), tagged(name, "gpu{device}")];
    let expanded = patterns.iter().flat_map(|pattern| pattern.components().fold(vec![PathBuf::new()], expand));
    let mut files: Vec<_> = expanded.filter(|path| path.is_file()).collect();
    files.sort();
    files
}

/// What `part` of a pattern can be in each of the `folders`.
fn expand(folders: Vec<PathBuf>, part: Component) -> Vec<PathBuf> {
    let pattern = part.as_os_str().as_bytes().replace("{device}", "{pid}");
    if !pattern.contains_str("{pid}") {
        return folders.iter().map(|folder| folder.join(part)).collect();
    }
    let matching = |folder: PathBuf| {
        let names = Path::new(".").join(&folder).read_dir().into_iter().flatten().flatten().map(|it| it.file_name());
        names.filter(|name| matches(&pattern, name.as_bytes())).map(move |name| folder.join(name))
    };
    folders.into_iter().flat_map(matching).collect()
}

/// `{pid}` stands for a digit and whatever follows it, as a name that is taken gains more.
fn matches(pattern: &[u8], name: &[u8]) -> bool {
    let Some((start, rest)) = pattern.split_once_str("{pid}") else { return pattern == name };
    let after = name.strip_prefix(start).filter(|after| after.first().is_some_and(u8::is_ascii_digit));
    after.is_some_and(|after| (1..=after.len()).any(|end| matches(rest, &after[end..])))
}

fn role_of(path: &Path, program: &Program) -> Option<&'static str> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let own = identity(path)?;
    let is_same = |name: &[u8]| identity(OsStr::from_bytes(name).as_ref()) == Some(own);
    let words = [program.file().as_os_str()].into_iter().chain(program.arguments().iter().map(AsRef::as_ref));
    match () {
        () if has_python_suffix(path) || path.extension().is_some_and(|it| it == "ipynb") => Some("a Python source"),
        () if words.flat_map(|word| possible_files(word.as_bytes())).any(is_same) => {
            Some("the program's script or one of its arguments")
        }
        () if is_same(b"/dev/stdin") => Some("the program's standard input"),
        () if is_same(b"/dev/stdout") => Some("the program's standard output"),
        () if is_same(b"/dev/stderr") => Some("the program's standard error"),
        () => None,
    }
}

/// Also those in `--input=FILE`, `-iFILE`, `@FILE`, `FILE,FILE` and a shell's command line.
fn possible_files(word: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (value, short) = (word.split_once_str("=").map(|(_, value)| value), word.get(2..).filter(|_| word[0] == b'-'));
    let parts = word.split(|byte| byte.is_ascii_whitespace() || b"=,:;@<>|&()'\"".contains(byte));
    [word].into_iter().chain(value).chain(short).chain(parts)
}

fn may_be_a_report(path: &Path) -> bool {
    let mut start = Vec::new();
    path.extension().is_some_and(|suffix| suffix == "html" || suffix == "htm")
        || File::open(path).and_then(|file| file.take(PAGE_START.len() as u64).read_to_end(&mut start)).is_ok()
            && (start.is_empty() || start == PAGE_START)
}
