//! Exporting C functions. A caller's pointers are trusted, as NVIDIA's own libraries trust them.

use std::ffi::{c_char, c_int};
use std::sync::atomic::{AtomicUsize, Ordering};

/// Zero is success in every one of the libraries.
pub type Status = c_int;
/// Where a call puts a result, if its caller wants it.
pub type Out<'a, T> = Option<&'a mut T>;

/// Each body gives a `Result<(), Status>`.
macro_rules! export {
    ($($(#[$doc:meta])* fn $name:ident($($argument:tt: $kind:ty),* $(,)?) $body:block)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $kind),*) -> $crate::export::Status {
            #[allow(clippy::redundant_closure_call, reason = "it lets the body use `?`")]
            let result: Result<(), $crate::export::Status> = (|| $body)();
            result.err().unwrap_or(0)
        }
    )*};
}

/// Calls that have nothing to do here, and no result.
macro_rules! succeed {
    ($($name:ident)*) => { export! { $(fn $name() { Ok(()) })* } };
}

/// Calls that give a handle in their first argument.
macro_rules! create {
    ($($name:ident)*) => {
        export! { $(fn $name(out: $crate::export::Out<usize>) { $crate::export::put(out, $crate::export::handle()) })* }
    };
}

/// Calls that a job may make, and that the stand-in can't answer correctly.
macro_rules! refuse {
    ($status:expr; $($name:ident)*) => {
        export! { $(fn $name() { Err($crate::export::refusal(stringify!($name), $status)) })* }
    };
}

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    ($to:ident) => {
        concat!("jmp ", stringify!($to), "@PLT")
    };
}
#[cfg(not(target_arch = "x86_64"))]
macro_rules! jump {
    ($to:ident) => {
        concat!("b ", stringify!($to))
    };
}

/// Further names for an exported function. The caller's arguments pass through untouched.
macro_rules! alias {
    ($($name:ident = $to:ident),*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        extern "C" fn $name() {
            std::arch::naked_asm!(jump!($to))
        }
    )*};
}

pub fn put<T>(out: Out<T>, value: T) -> Result<(), Status> {
    out.into_iter().zip([value]).for_each(|(out, value)| *out = value);
    Ok(())
}

/// Text for a caller's buffer, cut to fit.
pub fn put_text(buffer: *mut c_char, capacity: usize, text: &str) -> Result<(), Status> {
    let bytes = [&text.as_bytes()[..text.len().min(capacity.saturating_sub(1))], &[0]].concat();
    // SAFETY: the caller's buffer has this capacity.
    unsafe { buffer.copy_from(bytes.as_ptr().cast(), bytes.len().min(capacity)) };
    Ok(())
}

/// A number that is no other handle, and none of the special streams.
pub fn handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

pub fn refusal(call: &str, status: Status) -> Status {
    // A refusal is expected while cuDNN plans, since it first looks for a device.
    if !crate::machine::IS_HIDDEN.get() {
        crate::notes::refuse(call);
    }
    status
}
