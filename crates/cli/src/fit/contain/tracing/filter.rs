//! The seccomp filter that stops the job for its tracer.

use super::{calls, landlock, names};
use anyhow::Context;
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter,
};
use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_TRACE};
use std::path::PathBuf;

const ARCHITECTURE: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };
/// The offsets of the fields of `struct seccomp_data`.
const NUMBER_AT: u32 = 0;
const ARCHITECTURE_AT: u32 = 4;
const ARGUMENTS_AT: u32 = 16;
/// This is `mseal`. A newer call might take a path, so the job is told that this kernel lacks it.
const LAST_KNOWN_CALL: u32 = 462;
/// These calls would reach files without the tracer seeing. Programs have fallbacks, since old kernels lack them.
const MISSING: [i64; 3] = [libc::SYS_io_uring_setup, libc::SYS_openat2, libc::SYS_open_by_handle_at];
const FORBIDDEN: [i64; 8] = [
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_move_mount,
    libc::SYS_mount_setattr,
    libc::SYS_chroot,
    libc::SYS_pivot_root,
    libc::SYS_swapon,
    libc::SYS_swapoff,
];

fn step(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(at: u32) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, at)
}

fn give(action: u32) -> sock_filter {
    step(BPF_RET | BPF_K, action)
}

/// Runs `then`, which must end in an action, if the loaded word passes the test.
fn when(test: u32, value: u32, then: &[sock_filter]) -> Vec<sock_filter> {
    [&[sock_filter { jf: then.len() as u8, ..step(BPF_JMP | test | BPF_K, value) }], then].concat()
}

/// Gives `action` if an argument has all of these bits, and otherwise goes on.
fn if_bits(argument: u32, bits: i32, action: u32) -> Vec<sock_filter> {
    let masked = [load(ARGUMENTS_AT + 8 * argument), step(BPF_ALU | BPF_AND | BPF_K, bits as u32)];
    [&masked[..], &when(BPF_JEQ, bits as u32, &[give(action)])].concat()
}

fn program() -> Vec<sock_filter> {
    let (missing, trace, allow) = (SECCOMP_RET_ERRNO | libc::ENOSYS as u32, SECCOMP_RET_TRACE, SECCOMP_RET_ALLOW);
    let mut program = vec![load(ARCHITECTURE_AT)];
    program.extend([sock_filter { jt: 1, ..step(BPF_JMP | BPF_JEQ | BPF_K, ARCHITECTURE) }, give(missing)]);
    program.push(load(NUMBER_AT));
    program.extend(when(BPF_JGT, LAST_KNOWN_CALL, &[give(missing)]));
    let mut on = |number: i64, then: &[sock_filter]| program.extend(when(BPF_JEQ, number as u32, then));
    let unless_marked =
        [&[load(ARGUMENTS_AT)][..], &when(BPF_JEQ, names::UNTRACED as u32, &[give(allow)]), &[give(trace)]].concat();
    // With that flag it is `fstat`, which is frequent and names no file.
    on(libc::SYS_newfstatat, &[if_bits(3, libc::AT_EMPTY_PATH, allow), unless_marked.clone()].concat());
    let if_writing = when(BPF_JSET, names::WRITING_FLAGS as u32, &[give(trace)]);
    on(libc::SYS_openat, &[vec![load(ARGUMENTS_AT + 16)], if_writing, unless_marked].concat());
    // Only a shared mapping for writing can change a file.
    let if_shared = [if_bits(3, libc::MAP_SHARED, trace), vec![give(allow)]].concat();
    let if_written = when(BPF_JEQ, libc::PROT_WRITE as u32, &if_shared);
    let protection = [load(ARGUMENTS_AT + 16), step(BPF_ALU | BPF_AND | BPF_K, libc::PROT_WRITE as u32)];
    on(libc::SYS_mmap, &[&protection[..], &if_written, &[give(allow)]].concat());
    // With no address it is `send`, which is frequent.
    on(
        libc::SYS_sendto,
        &[vec![load(ARGUMENTS_AT + 40)], when(BPF_JEQ, 0, &[give(allow)]), vec![give(trace)]].concat(),
    );
    MISSING.into_iter().for_each(|number| on(number, &[give(missing)]));
    FORBIDDEN.into_iter().for_each(|number| on(number, &[give(SECCOMP_RET_ERRNO | libc::EPERM as u32)]));
    let traced = (0..=LAST_KNOWN_CALL.into()).filter(|number| calls::kind(*number).is_some());
    traced.for_each(|number| on(number, &[give(trace)]));
    program.push(give(allow));
    program
}

/// Contains this process, which is being traced, and all that it starts.
pub fn enter(writable: &[PathBuf]) -> anyhow::Result<()> {
    rustix::thread::set_no_new_privs(true)?;
    // Landlock is only a second line of defence behind the tracer, so the job can run without it.
    let _ = landlock::allow_writes_only_in(writable).inspect_err(|error| log::debug!("no Landlock: {error}"));
    let mut steps = program();
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the program.
    let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
    if status != 0 {
        return Err(std::io::Error::last_os_error()).context("no seccomp");
    }
    rustix::fs::access(calls::PROBE, rustix::fs::Access::EXISTS).context("a traced call can't be changed")
}
