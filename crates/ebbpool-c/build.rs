//! Names the shared library, and keeps it from being unloaded under its own threads and other copies of it.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libebbpool.so,-z,nodelete");
}
