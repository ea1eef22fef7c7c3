//! Finding the functions that a loaded library calls, and pointing its calls elsewhere.

use crate::sys;
use core::ffi::{CStr, c_char, c_int};
use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// `RTLD_LAZY | RTLD_NOLOAD`.
const IF_LOADED: c_int = 5;
const RTLD_DEFAULT: isize = 0;
/// Tags of the dynamic section. A library that was built with `-fno-plt` has its calls among the plain relocations.
const STRINGS: usize = 5;
const SYMBOLS: usize = 6;
const RELOCATIONS_AND_SIZES: [(usize, usize); 2] = [(23, 2), (7, 8)];
/// `GLOB_DAT` and `JUMP_SLOT`.
const CALLS: [u32; 2] = if cfg!(target_arch = "x86_64") { [6, 7] } else { [1025, 1026] };

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> Option<&'static LinkMap>;
}

/// How glibc's handles begin.
#[repr(C)]
struct LinkMap {
    base: usize,
    name: usize,
    dynamic: *const [usize; 2],
}

#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: isize,
}

#[repr(C)]
struct Symbol {
    name: u32,
    rest: [u32; 5],
}

pub struct Library(&'static LinkMap);

impl Library {
    /// Finds a library that is already loaded, and keeps it loaded.
    pub fn loaded(name: &CStr) -> Option<Self> {
        // SAFETY: the name ends in a zero, and nothing new is loaded.
        unsafe { dlopen(name.as_ptr(), IF_LOADED) }.map(Self)
    }

    /// In the loader's order: what is preloaded or global, and then the library's own dependencies.
    pub fn function(&self, name: *const c_char) -> Option<usize> {
        let handles = [RTLD_DEFAULT, core::ptr::from_ref(self.0) as isize];
        // SAFETY: both are handles, and callers' names end in a zero.
        handles.into_iter().map(|handle| unsafe { sys::dlsym(handle, name) } as usize).find(|address| *address != 0)
    }

    fn entry(&self, tag: usize) -> Option<usize> {
        // SAFETY: the section ends in a zero tag.
        let entries = (0..).map(|index| unsafe { *self.0.dynamic.add(index) });
        entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map(|entry| entry[1])
    }

    /// The loader adds the base to these, unless the section is read-only.
    fn address(&self, tag: usize) -> Option<usize> {
        self.entry(tag).map(|address| if address < self.0.base { self.0.base + address } else { address })
    }

    /// `None` if it has no call of that name.
    pub fn redirect(&self, name: &CStr, to: usize) -> Option<()> {
        let (strings, symbols) = (self.address(STRINGS)? as *const c_char, self.address(SYMBOLS)? as *const Symbol);
        let table = |(start, size)| {
            let (start, count) =
                (self.address(start)? as *const Relocation, self.entry(size)? / size_of::<Relocation>());
            // SAFETY: the loader has read the same table.
            Some(unsafe { core::slice::from_raw_parts(start, count) })
        };
        // SAFETY: as above.
        let name_of =
            |it: &Relocation| unsafe { CStr::from_ptr(strings.add((*symbols.add(it.symbol as _)).name as _)) };
        let all = RELOCATIONS_AND_SIZES.into_iter().filter_map(table).flatten();
        let mut found = None;
        for call in all.filter(|it| CALLS.contains(&it.kind) && name_of(it) == name) {
            let (place, page) = (self.0.base + call.offset, sys::page_bytes());
            // SAFETY: the page is data, and the place holds the address of a function with the same signature.
            unsafe {
                sys::call(sys::MPROTECT, [place / page * page, page, sys::READ_WRITE as usize]).ok()?;
                AtomicUsize::from_ptr(place as *mut usize).store(to, SeqCst);
            }
            found = Some(());
        }
        found
    }
}

/// Declares C functions that may be called once `$find` has found them all in a library.
macro_rules! functions {
    ($find:ident; $(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        #[allow(non_upper_case_globals, reason = "they have the C functions' names")]
        mod addresses {
            use core::sync::atomic::AtomicUsize;
            $(pub static $name: AtomicUsize = AtomicUsize::new(0);)*
        }

        pub fn $find(library: &$crate::device::imports::Library) -> Option<()> {
            $(
                let address = library.function(concat!(stringify!($name), "\0").as_ptr().cast())?;
                addresses::$name.store(address, core::sync::atomic::Ordering::SeqCst);
            )*
            Some(())
        }

        $(
            #[allow(non_snake_case, reason = "it has the C function's name")]
            pub(super) fn $name($($argument: $kind),*) -> $result {
                let address = addresses::$name.load(core::sync::atomic::Ordering::SeqCst);
                // SAFETY: the address is that of a C function with this signature.
                unsafe { core::mem::transmute::<usize, extern "C" fn($($kind),*) -> $result>(address)($($argument),*) }
            }
        )*
    };
}
pub(super) use functions;
