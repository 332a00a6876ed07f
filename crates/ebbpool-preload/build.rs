//! Keeps the library from being unloaded, and its own calls from going to another object's functions of the same names.
//! The command embeds it, so it has no debugging information.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-Bsymbolic,--strip-debug");
}
