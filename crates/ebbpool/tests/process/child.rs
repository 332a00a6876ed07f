//! Running a case in a new process, or a part of one in a forked child. An alarm ends either if it hangs.

use std::io::Write;
use std::panic::catch_unwind;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use ebbpool::{Backend, Device};

const IS_CHILD: &str = "EBBPOOL_TEST_CHILD";
const IS_ON_HOST: &str = "EBBPOOL_TEST_ON_HOST";
const DONE: &str = "the case has reached its end\n";

/// Makes the tests `case::standin` and `case::cuda` from functions.
macro_rules! cases {
    (on $drivers:tt: $($case:ident),+ $(,)?) => {$(
        mod $case {
            cases!(@each $drivers super::$case);
        }
    )+};
    (@each [$($driver:ident),+] $case:expr) => {$(
        #[test]
        fn $driver() {
            crate::child::$driver($case);
        }
    )+};
}

pub fn host(case: fn()) {
    run(&[(IS_ON_HOST, "1")], case);
}

pub fn is_on_host() -> bool {
    env::var_os(IS_ON_HOST).is_some()
}

pub fn standin(case: fn()) {
    with_library(Library::Standin(&[]), &[("STANDIN", "1")], case);
}

pub fn cuda(case: fn()) {
    if is_child() || Device::auto(0).unwrap().backend() == Backend::Cuda {
        return run(&[], case);
    }
    let required = env::var_os("EBBPOOL_TEST_GPU").is_some_and(|value| value == "required");
    assert!(!required, "EBBPOOL_TEST_GPU=required, but: {}", Device::cuda(0).unwrap_err());
    // The test runner hides what `eprintln!` prints, but not this.
    let note = format!("no GPU: {} is skipped, and shows as ok\n", thread::current().name().unwrap());
    std::io::stderr().write_all(note.as_bytes()).unwrap();
}

/// What the process finds as `libcuda.so.1`.
pub enum Library {
    /// An empty file, which hides a real driver.
    Unloadable,
    /// With these arguments to the compiler.
    Standin(&'static [&'static str]),
}

pub fn with_library(library: Library, variables: &[(&str, &str)], case: fn()) {
    if is_child() {
        return run(&[], case);
    }
    let folder = env::temp_dir().join(format!("ebbpool-{}-{:?}", std::process::id(), thread::current().id()));
    fs::create_dir_all(&folder).unwrap();
    let outcome = catch_unwind(|| {
        match library {
            Library::Unloadable => fs::write(folder.join("libcuda.so.1"), "").unwrap(),
            Library::Standin(arguments) => compile(&folder, arguments),
        }
        run(&[variables, &[("LD_LIBRARY_PATH", folder.to_str().unwrap())]].concat(), case);
    });
    fs::remove_dir_all(&folder).unwrap();
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

fn compile(folder: &Path, arguments: &[&str]) {
    // Each entry point that the backend names and the stand-in lacks says that it is not supported.
    let words = include_str!("../../src/driver/cuda/api.rs").split(|c: char| !c.is_alphanumeric() && c != '_');
    let is_call = |word: &&str| word.strip_prefix("cu").is_some_and(|rest| rest.starts_with(char::is_uppercase));
    let calls = std::collections::BTreeSet::from_iter(words.filter(is_call));
    let rest = calls.iter().map(|call| format!("__attribute__((weak)) int {call}(void) {{ return 801; }}\n"));
    fs::write(folder.join("rest.c"), rest.collect::<String>()).unwrap();
    fs::write(folder.join("libcuda.c"), include_str!("libcuda.c")).unwrap();
    let mut cc = Command::new("cc");
    cc.current_dir(folder).args("-shared -fPIC -pthread libcuda.c rest.c -o libcuda.so.1".split(' ')).args(arguments);
    let output = cc.output().expect("the stand-in driver needs a C compiler");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn is_child() -> bool {
    env::var_os(IS_CHILD).is_some()
}

/// Runs this test again in a new process, where it is `case`. That must reach its end, exit with 0 and report nothing.
fn run(variables: &[(&str, &str)], case: fn()) {
    if is_child() {
        // SAFETY: it takes no pointer.
        unsafe { libc::alarm(60) };
        case();
        exit();
    }
    let mut again = Command::new(env::current_exe().unwrap());
    again.args([thread::current().name().unwrap(), "--exact", "--nocapture"]).env(IS_CHILD, "1");
    // So that it sees only the pools of the processes that it starts.
    again.env("EBBPOOL_GROUP", format!("test {} {:?}", std::process::id(), thread::current().id()));
    let output = again.envs(variables.iter().copied()).output().unwrap();
    let (status, errors) = (output.status, String::from_utf8_lossy(&output.stderr));
    assert!(status.success() && output.stdout.ends_with(DONE.as_bytes()) && errors.is_empty(), "{status}\n{errors}");
}

/// Ends the case here, through the exit handlers, and drops nothing.
pub fn exit() -> ! {
    print!("{DONE}");
    std::process::exit(0)
}

/// Runs `work` in a forked child, which must end well. The parent gets `inherited` back.
#[track_caller]
pub fn forked<T>(inherited: T, work: impl FnOnce(T)) -> T {
    let (ended_well, inherited) = crate::fork::in_child(inherited, work);
    assert!(ended_well, "the forked child failed, crashed or hung");
    inherited
}
