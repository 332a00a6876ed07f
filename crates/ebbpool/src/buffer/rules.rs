//! What the compiler must refuse. Each program has a twin that differs in one thing and compiles, so that it cannot fail
//! for another reason.

macro_rules! program {
    ($mode:literal, $($code:expr),*) => {
        concat!(
            "```", $mode, "\nuse ebbpool::*;\nfn case(pool: Pool, s: Stream, mut a: Buffer<u32>) -> Result<()> {\n",
            $($code, "\n",)*
            "Ok(())\n}\n```\n"
        )
    };
}

/// `early` may come after `last`, and not before it. Or, `bad` is refused where `good` is not.
macro_rules! rule {
    ($name:ident, $error:literal: $start:literal, $early:literal before $last:literal) => {
        rule!($name, $error: $start, concat!($early, $last), but concat!($last, $early));
    };
    ($name:ident, $error:literal: $start:literal, $bad:expr, but $good:expr) => {
        #[doc = program!($error, $start, $bad)]
        #[doc = program!("no_run", $start, $good)]
        mod $name {}
    };
}

rule!(a_freed_buffer_cannot_be_used, "compile_fail,E0382": "", "a.free()?;" before "a.to_vec(&s)?;");
rule!(a_freed_reference_cannot_be_used, "compile_fail,E0382":
    "let a = a.into_shared();", "a.free()?;" before "a.to_vec(&s)?;");
rule!(a_slice_cannot_outlive_its_buffer, "compile_fail,E0505":
    "let part = a.slice(..)?;", "drop(a);" before "part.to_vec(&s)?;");
rule!(a_slice_cannot_outlive_its_reference, "compile_fail,E0505":
    "let a = a.into_shared(); let part = a.slice(..)?;", "a.free()?;" before "part.to_vec(&s)?;");
rule!(a_slice_cannot_outlive_a_resize, "compile_fail,E0502":
    "let part = a.slice(..)?;", "a.resize(9, &s)?;" before "part.to_vec(&s)?;");
rule!(a_buffer_cannot_be_written_under_a_slice, "compile_fail,E0502":
    "let part = a.slice(..)?;", "a.fill(1, &s)?;" before "part.to_vec(&s)?;");
rule!(a_buffer_cannot_be_read_under_a_writer, "compile_fail,E0502":
    "let mut part = a.slice_mut(..)?;", "a.to_vec(&s)?;" before "part.fill(1, &s)?;");
rule!(a_writer_cannot_be_copied, "compile_fail,E0382":
    "let mut part = a.slice_mut(..)?;", "let other = part;" before "part.fill(1, &s)?;");
rule!(a_buffer_cannot_outlive_its_scope, "compile_fail,E0505":
    "let scope = pool.scope()?; let b = scope.zeroed::<u8>(1, &s)?;", "drop(scope);" before "drop(b);");
rule!(what_an_inner_scope_keeps_cannot_outlive_the_outer, "compile_fail,E0505":
    "let outer = pool.scope()?; let b = { let inner = outer.scope()?; inner.keep(inner.zeroed::<u8>(1, &s)?)? };",
    "drop(outer);" before "drop(b);");
rule!(a_buffer_cannot_outlive_a_borrowed_resource, "compile_fail,E0505":
    "let b = Buffer::<u8, _>::new(&pool, 1, &s)?;", "drop(pool);" before "drop(b);");
rule!(a_slice_cannot_write, "compile_fail,E0599": "", "a.slice(..)?.fill(1, &s)?;", but "a.slice_mut(..)?.fill(1, &s)?;");
rule!(a_shared_reference_cannot_write, "compile_fail,E0599": "", "a.into_shared().fill(1, &s)?;", but "a.fill(1, &s)?;");
rule!(a_workspace_cannot_escape, "compile_fail": "",
    "pool.with_workspace::<u8, _>(1, &s, |work| work)?;", but "pool.with_workspace::<u8, _>(1, &s, |work| work.len())?;");
rule!(elements_are_plain_data, "compile_fail,E0277": "", "pool.buffer::<bool>(1, &s)?;", but "pool.buffer::<u8>(1, &s)?;");
#[cfg(feature = "cudarc")]
rule!(an_argument_cannot_outlive_its_buffer, "compile_fail,E0505":
    "let arg = a.arg(&s)?;", "drop(a);" before "drop(arg);");
#[cfg(feature = "cudarc")]
rule!(a_buffer_cannot_be_read_under_an_argument_that_writes, "compile_fail,E0502":
    "let arg = a.arg_mut(&s)?;", "a.to_vec(&s)?;" before "drop(arg);");
