//! Lets the watcher reach a Python process that takes no steps, without interrupting any of the job's threads.
//!
//! It has no dependencies. Every symbol comes from the interpreter that loads it, or from that one's libc.

#![no_std]
#![cfg(target_os = "linux")]

mod ffi;
mod module;
mod thread;

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    ffi::abort()
}
