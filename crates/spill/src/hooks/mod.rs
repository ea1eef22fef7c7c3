//! The C functions that this library replaces. A caller's pointers are trusted, as libc trusts them.

mod allocation;
mod fork;
mod mapping;
mod shared;

use crate::{arenas, job, next, sys};

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

extern "C" fn start() {
    next::find_all();
    allocation::start();
    arenas::start();
    // Clear any failed look-up, so that the job doesn't take it for its own.
    sys::dlerror();
    fork::register();
    job::join();
}
