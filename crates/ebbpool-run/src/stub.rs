//! A shared object with a name and dependencies, and no code or symbols.
//!
//! It is written at run time because it names the driver by its path, which differs from machine to machine.

use std::ffi::CStr;

use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Sym, PF_R, PF_W, PT_DYNAMIC, PT_GNU_STACK, PT_LOAD};

/// The names under which programs open the driver. Warp and cudarc try the second first.
pub const DRIVER_NAMES: [&CStr; 2] = [c"libcuda.so.1", c"libcuda.so"];

/// The tag that ends a dynamic section.
pub const DT_NULL: u64 = 0;
const DT_NEEDED: u64 = 1;
const DT_HASH: u64 = 4;
/// The tag of the string table.
pub const DT_STRTAB: u64 = 5;
/// The tag of the symbol table.
pub const DT_SYMTAB: u64 = 6;
const DT_STRSZ: u64 = 10;
const DT_SYMENT: u64 = 11;
const DT_SONAME: u64 = 14;

/// A multiple of every page size.
const ALIGN: u64 = 1 << 16;

/// One bucket and one chain, both empty.
const HASH_TABLE: [u32; 4] = [1, 1, 0, 0];

/// The object's bytes, for the same machine as the one whose header is `like`.
pub fn write(like: Elf64_Ehdr, soname: &CStr, needed: &[&CStr]) -> Vec<u8> {
    let (mut strings, mut dynamic) = (vec![0], Vec::new());
    for (tag, name) in needed.iter().map(|&name| (DT_NEEDED, name)).chain([(DT_SONAME, soname)]) {
        dynamic.push([tag, strings.len() as u64]);
        strings.extend(name.to_bytes_with_nul());
    }
    let symbols = [0; size_of::<Elf64_Sym>()];
    let symbols_at = (size_of::<Elf64_Ehdr>() + 3 * size_of::<Elf64_Phdr>()) as u64;
    let hash_at = symbols_at + symbols.len() as u64;
    let dynamic_at = hash_at + size_of_val(&HASH_TABLE) as u64;
    dynamic.extend([[DT_SYMTAB, symbols_at], [DT_SYMENT, symbols.len() as u64], [DT_HASH, hash_at]]);
    let strings_at = dynamic_at + 16 * (dynamic.len() as u64 + 3);
    dynamic.extend([[DT_STRTAB, strings_at], [DT_STRSZ, strings.len() as u64], [DT_NULL, 0]]);

    let segment = |p_type, at, end: u64, p_align| Elf64_Phdr {
        p_type,
        p_flags: PF_R | PF_W,
        p_offset: at,
        p_vaddr: at,
        p_paddr: at,
        p_filesz: end - at,
        p_memsz: end - at,
        p_align,
    };
    let segments = [
        segment(PT_LOAD, 0, strings_at + strings.len() as u64, ALIGN),
        segment(PT_DYNAMIC, dynamic_at, strings_at, 8),
        // Without this, the loader would make every stack executable.
        segment(PT_GNU_STACK, 0, 0, 16),
    ];
    let header = Elf64_Ehdr {
        e_entry: 0,
        e_phoff: size_of::<Elf64_Ehdr>() as u64,
        e_phnum: segments.len() as u16,
        e_shoff: 0,
        e_shnum: 0,
        e_shstrndx: 0,
        ..like
    };
    // SAFETY: ELF's headers have no padding.
    let (header, segments) = unsafe { (bytes_of(&header), bytes_of(&segments)) };
    [header, segments, &symbols, bytemuck::cast_slice(&HASH_TABLE), bytemuck::cast_slice(&dynamic), &strings].concat()
}

/// # Safety
/// `T` has no padding.
unsafe fn bytes_of<T>(value: &T) -> &[u8] {
    // SAFETY: the caller's contract.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(value).cast(), size_of::<T>()) }
}
