//! Builds the library that `ebbpool run` preloads, which the command embeds, as `cargo install` installs no library.
//!
//! Cargo cannot depend on a built library, so this runs cargo again, on a package that depends on nothing else.
//! `EBBPOOL_PRELOAD_LIBRARY` names a library that is built already, to use instead.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const BUILT: &str = "EBBPOOL_PRELOAD_LIBRARY";

fn main() {
    println!("cargo::rerun-if-env-changed={BUILT}");
    let library = match env::var_os(BUILT).filter(|name| !name.is_empty()).map(PathBuf::from) {
        Some(path) if path.is_absolute() && path.is_file() => path,
        Some(path) => panic!("{BUILT} must be the absolute path of libebbpool_preload.so, not {path:?}"),
        None => build(&Path::new(&variable("OUT_DIR")).join("preload")),
    };
    println!("cargo::rustc-env=PRELOAD_LIBRARY={}", library.display());
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}

fn build(package: &Path) -> PathBuf {
    let (target, is_release) = (variable("TARGET"), variable("PROFILE") == "release");
    write_package(package).unwrap_or_else(|error| panic!("cannot write in {}: {error}", package.display()));
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["build", "-p", "ebbpool-preload", "--target", &target]).args(is_release.then_some("--release"));
    cargo.arg("--manifest-path").arg(package.join("Cargo.toml"));
    // The cargo that runs this script has locked its own directories.
    cargo.envs(["CARGO_TARGET_DIR", "CARGO_BUILD_BUILD_DIR"].map(|name| (name, package.join("target"))));
    cargo.env(format!("CARGO_PROFILE_{}_OPT_LEVEL", if is_release { "RELEASE" } else { "DEV" }), variable("OPT_LEVEL"));
    if let Some(linker) = env::var_os("RUSTC_LINKER") {
        cargo.env(format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace(['-', '.'], "_")), linker);
    }
    let done = cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").output().expect("cannot start cargo");
    assert!(done.status.success(), "cannot build ebbpool-preload:\n{}", String::from_utf8_lossy(&done.stderr));

    let library = package.join("target").join(target).join(variable("PROFILE")).join("libebbpool_preload.so");
    // A rule for make, in which a backslash escapes a space.
    let rule = fs::read_to_string(library.with_extension("d")).expect("cargo lists the library's sources");
    for source in rule.replace("\\ ", "\0").split_whitespace().skip(1) {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
    library
}

/// Our crates come from the directories beside this one's, as in a checkout, or else from the registry.
fn write_package(package: &Path) -> std::io::Result<()> {
    let own = PathBuf::from(variable("CARGO_MANIFEST_DIR"));
    let mut manifest = format!(
        "package = {{ name = 'embedder', edition = '2024' }}\n\
         lib.path = 'lib.rs'\n\
         workspace = {{}}\n\
         profile.dev.debug = false\n\
         profile.release = {{ lto = 'thin', codegen-units = 1 }}\n\
         dependencies.ebbpool-preload = '={}'\n",
        variable("CARGO_PKG_VERSION")
    );
    for part in ["", "-capi", "-interposer", "-preload", "-report", "-run", "-settings", "-trace"] {
        let sibling = own.with_file_name(format!("ebbpool{part}"));
        if sibling.join("Cargo.toml").is_file() {
            manifest += &format!("patch.crates-io.ebbpool{part}.path = {sibling:?}\n");
            println!("cargo::rerun-if-changed={}", sibling.join("Cargo.toml").display());
        }
    }
    fs::create_dir_all(package)?;
    // A package has its own lock file, and a checkout has the workspace's.
    if let Some(lock) = own.ancestors().take(3).map(|folder| folder.join("Cargo.lock")).find(|lock| lock.is_file()) {
        println!("cargo::rerun-if-changed={}", lock.display());
        fs::write(package.join("Cargo.lock"), fs::read(lock)?)?;
    }
    fs::write(package.join("lib.rs"), "")?;
    fs::write(package.join("Cargo.toml"), manifest)
}
