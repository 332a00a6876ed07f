//! Keeps the extension from being unloaded under its own threads, its exports and other copies of the C library.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
