//! The objects that the loader has mapped, and their references to variables of one word.
//!
//! Nothing here allocates, as it runs before the constructors of the program's `malloc`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::slice;

use ebbpool_run::stub::{DT_NULL, DT_STRTAB, DT_SYMTAB};
use libc::{Elf64_Phdr, Elf64_Rela, Elf64_Sym, PROT_READ, PROT_WRITE, PT_DYNAMIC, PT_GNU_RELRO, PT_LOAD, dl_phdr_info};

const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const STT_OBJECT: u8 = 1;
const SHN_UNDEF: u16 = 0;

/// A shared library, or the program. It stays mapped for as long as it is borrowed.
pub struct Object<'a>(&'a dl_phdr_info);

/// A word in which the loader has put a variable's address plus `addend`, or else [a copy](Self::is_copy) of the variable.
pub struct Reference<'a> {
    pub name: &'a CStr,
    pub addend: usize,
    /// Where the variable is, if the object that refers to it defines it too.
    pub definition: Option<usize>,
    word: *mut usize,
    object: &'a Object<'a>,
}

/// Visits the objects in the order of their loading, until one gives something. None is loaded or unloaded meanwhile, and
/// `visit` may call this again.
pub fn find<T>(mut visit: impl FnMut(&Object) -> Option<T>) -> Option<T> {
    type Visitor<'a> = &'a mut dyn FnMut(&Object) -> bool;
    unsafe extern "C" fn call(info: *mut dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the loader gives the first, and the second is the one below.
        unsafe { (*visitor.cast::<Visitor>())(&Object(&*info)).into() }
    }
    let mut found = None;
    let mut visitor: Visitor = &mut |object| {
        found = visit(object);
        found.is_some()
    };
    // SAFETY: `visitor` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visitor).cast()) };
    found
}

pub fn for_each(mut visit: impl FnMut(&Object)) {
    find(|object| {
        visit(object);
        None::<()>
    });
}

impl<'a> Object<'a> {
    /// How many objects the process has ever loaded.
    pub fn loads(&self) -> u64 {
        self.0.dlpi_adds
    }

    pub fn path(&self) -> &[u8] {
        // SAFETY: the loader's name for it is a C string.
        unsafe { CStr::from_ptr(self.0.dlpi_name) }.to_bytes()
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segments(PT_LOAD).any(|segment| segment.contains(&address))
    }

    pub fn references(&'a self) -> impl Iterator<Item = Reference<'a>> {
        let base = self.0.dlpi_addr as usize;
        // The loader has added the base, unless the section is read-only.
        let table = |tag| self.dynamic(tag).map(|at| if self.contains(at) { at } else { base.wrapping_add(at) });
        let [strings, symbols] = [DT_STRTAB, DT_SYMTAB].map(|tag| table(tag).unwrap_or(0));
        let relocations = table(DT_RELA).zip(self.dynamic(DT_RELASZ)).map_or(&[][..], |(at, bytes)| {
            // SAFETY: the dynamic section says so, and the loader has read them.
            unsafe { slice::from_raw_parts(at as *const Elf64_Rela, bytes / size_of::<Elf64_Rela>()) }
        });
        relocations.iter().filter(|relocation| relocation.r_info >> 32 != 0).filter_map(move |relocation| {
            // SAFETY: the loader has read this symbol too.
            let symbol = unsafe { &*(symbols as *const Elf64_Sym).add((relocation.r_info >> 32) as usize) };
            let could_be_word = symbol.st_shndx == SHN_UNDEF || symbol.st_size == size_of::<usize>() as u64;
            (symbol.st_info & 0xf == STT_OBJECT && could_be_word).then(|| Reference {
                // SAFETY: and its name.
                name: unsafe { CStr::from_ptr((strings + symbol.st_name as usize) as *const c_char) },
                addend: relocation.r_addend as usize,
                definition: (symbol.st_shndx != SHN_UNDEF).then(|| base.wrapping_add(symbol.st_value as usize)),
                word: base.wrapping_add(relocation.r_offset as usize) as *mut usize,
                object: self,
            })
        })
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        // SAFETY: the loader says where the headers are.
        let headers: &[Elf64_Phdr] = unsafe { slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        headers.iter().filter(move |header| header.p_type == kind).map(|header| {
            let start = self.0.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
            start..start + header.p_memsz as usize
        })
    }

    fn dynamic(&self, wanted: u64) -> Option<usize> {
        let section = self.segments(PT_DYNAMIC).next()?;
        // SAFETY: the section is mapped, and is pairs of a tag and a value.
        let entries = unsafe { slice::from_raw_parts(section.start as *const [u64; 2], section.len() / 16) };
        let [_, value] = entries.iter().take_while(|[tag, _]| *tag != DT_NULL).find(|[tag, _]| *tag == wanted)?;
        Some(*value as usize)
    }
}

impl Reference<'_> {
    /// A program may have its own copy of a library's variable, which the library then uses too.
    pub fn is_copy(&self) -> bool {
        self.definition == Some(self.word as usize)
    }

    /// The address of whatever the loader has bound it to.
    pub fn target(&self) -> usize {
        // SAFETY: the loader has written the word.
        unsafe { self.word.read_unaligned() }.wrapping_sub(self.addend)
    }

    /// # Safety
    /// Nothing has used the word yet, and `value` is right for it.
    pub unsafe fn write(&self, value: usize) {
        // SAFETY: it takes a number.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page = self.word as usize / page_size * page_size;
        // The loader has taken write access from each page that ends within this segment.
        let is_protected = self.object.segments(PT_GNU_RELRO).any(|relro| relro.contains(&(page + page_size - 1)));
        // SAFETY: the page is the object's, and gets back the access that it had.
        unsafe {
            if libc::mprotect(page as *mut c_void, page_size, PROT_READ | PROT_WRITE) == 0 {
                self.word.write_unaligned(value);
            }
            if is_protected {
                libc::mprotect(page as *mut c_void, page_size, PROT_READ);
            }
        }
    }
}
