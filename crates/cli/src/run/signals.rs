//! Taking signals as data. They stay blocked in every thread, so no handler ever runs.

use std::mem::zeroed;

pub struct Signal {
    pub number: i32,
    /// `None` for the kernel, as with a key at the terminal.
    pub sender: Option<u32>,
}

fn set_of(signals: impl IntoIterator<Item = i32>) -> libc::sigset_t {
    // SAFETY: a zeroed set is an empty one, and `sigaddset` refuses numbers that it doesn't allow.
    unsafe {
        let mut set = zeroed();
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        set
    }
}

fn all_signals() -> libc::sigset_t {
    set_of(1..=libc::SIGRTMAX())
}

/// Call it before any thread starts. A real fault still ends the process: the kernel unblocks those.
pub fn block_all() {
    // SAFETY: the set is valid, and the default action has no handler to run.
    unsafe {
        libc::sigprocmask(libc::SIG_BLOCK, &all_signals(), std::ptr::null_mut());
        // If SIGCHLD were ignored, the kernel would discard the job's exit status.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
    }
}

pub fn wait() -> Signal {
    loop {
        // SAFETY: the kernel fills `info`, and gives a sender for signals whose code is not positive.
        unsafe {
            let mut info = zeroed();
            let number = libc::sigwaitinfo(&all_signals(), &mut info);
            if number > 0 {
                return Signal { number, sender: (info.si_code <= 0).then(|| info.si_pid() as u32) };
            }
        }
    }
}

/// As [`wait`], for at most this long.
pub fn wait_at_most(time: std::time::Duration) -> Option<Signal> {
    // SAFETY: as in `wait`; a zeroed `timespec` is a valid one.
    unsafe {
        let (mut info, mut timeout) = (zeroed(), zeroed::<libc::timespec>());
        (timeout.tv_sec, timeout.tv_nsec) = (time.as_secs() as _, time.subsec_nanos() as _);
        let number = libc::sigtimedwait(&all_signals(), &mut info, &timeout);
        (number > 0).then(|| Signal { number, sender: (info.si_code <= 0).then(|| info.si_pid() as u32) })
    }
}

pub fn send(pid: u32, signal: i32) {
    // SAFETY: the call takes two integers.
    unsafe { libc::kill(pid as i32, signal) };
}

/// Lets one signal have its usual effect on this process: to end it, or to stop it until it is continued.
pub fn raise_with_default_action(signal: i32) {
    // SAFETY: the set is valid, and the default action has no handler to run.
    unsafe {
        let disposition = libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set_of([signal]), std::ptr::null_mut());
        libc::pthread_sigmask(libc::SIG_BLOCK, &set_of([signal]), std::ptr::null_mut());
        libc::signal(signal, disposition);
    }
}

/// A group that began outside our PID namespace reads as 0, which rustix refuses.
pub fn shares_our_group(pid: u32) -> bool {
    // SAFETY: the calls take and return integers.
    unsafe { libc::getpgid(pid as i32) == libc::getpgrp() }
}
