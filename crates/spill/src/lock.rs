//! A lock that can be held across a fork. A thread that already holds it gets `None`, and does not deadlock.

use crate::sys;
use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

const FREE: u32 = 0;
const HELD: u32 = 1;
const WAITED_FOR: u32 = 2;
const SPINS: usize = 100;
const WAIT_PRIVATE: usize = 128;
const WAKE_PRIVATE: usize = 129;
/// A waiter looks this often for whether the holder has begun a fork.
const WAIT: [i64; 2] = [0, 2_000_000];

pub struct Lock<T> {
    state: AtomicU32,
    holder: AtomicUsize,
    is_forking: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder reaches the value, and nothing in those values is tied to a thread.
unsafe impl<T> Sync for Lock<T> {}

pub struct Guard<'a, T>(&'a Lock<T>);

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        let (state, holder) = (AtomicU32::new(FREE), AtomicUsize::new(0));
        Self { state, holder, is_forking: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    /// `None` if this thread holds it already.
    pub fn lock(&self) -> Option<Guard<'_, T>> {
        self.acquire(true)
    }

    /// `None` during a fork too: `fork` goes on to take libc's locks, and the caller may hold one of those.
    pub fn lock_unless_forking(&self) -> Option<Guard<'_, T>> {
        self.acquire(false)
    }

    fn acquire(&self, waits_for_fork: bool) -> Option<Guard<'_, T>> {
        let thread = sys::pthread_self();
        if self.holder.load(Relaxed) == thread {
            return None;
        }
        let take = || self.state.compare_exchange_weak(FREE, HELD, Acquire, Relaxed).is_ok();
        if !(0..SPINS).any(|_| take() || (core::hint::spin_loop(), false).1) {
            while self.state.swap(WAITED_FOR, Acquire) != FREE {
                if !waits_for_fork && self.is_forking.load(Relaxed) {
                    return None;
                }
                let arguments = [self.state.as_ptr() as _, WAIT_PRIVATE, WAITED_FOR as _, WAIT.as_ptr() as _];
                // SAFETY: both pointers outlast the call.
                let _ = unsafe { sys::call(sys::FUTEX, arguments) };
            }
        }
        self.holder.store(thread, Relaxed);
        Some(Guard(self))
    }

    /// Unlocks it in a new child, where the holding thread may not exist. The caller must not trust the value.
    pub fn reset_in_child(&self) {
        self.holder.store(0, Relaxed);
        self.state.store(FREE, Relaxed);
    }

    /// Takes back, in the parent or the child, what this thread kept with `keep_for_fork`.
    pub fn after_fork(&self) -> Option<Guard<'_, T>> {
        let is_ours = self.holder.load(Relaxed) == sys::pthread_self() && self.is_forking.swap(false, Relaxed);
        is_ours.then(|| Guard(self))
    }
}

impl<T> Guard<'_, T> {
    pub fn keep_for_fork(self) {
        self.0.is_forking.store(true, Relaxed);
        core::mem::forget(self);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the lock is held.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        self.0.holder.store(0, Relaxed);
        if self.0.state.swap(FREE, Release) == WAITED_FOR {
            // SAFETY: the pointer outlasts the call.
            let _ = unsafe { sys::call(sys::FUTEX, [self.0.state.as_ptr() as usize, WAKE_PRIVATE, 1]) };
        }
    }
}
