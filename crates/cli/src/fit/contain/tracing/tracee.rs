//! A stopped thread's registers and memory.

use std::io;
use std::path::PathBuf;

pub type Arguments = [u64; 6];

const WORD: usize = size_of::<usize>();
/// Code may keep data this far below its stack pointer.
const RED_ZONE_BYTES: u64 = 128;
const NT_PRSTATUS: usize = 1;

#[derive(Clone, Copy)]
pub struct Tracee(pub i32);

/// A system call that has yet to run.
pub struct Call {
    pub tracee: Tracee,
    pub number: i64,
    pub arguments: Arguments,
    registers: libc::user_regs_struct,
    /// The stack is free below this.
    free_from: u64,
}

#[cfg(target_arch = "x86_64")]
mod machine {
    use super::Tracee;
    use libc::user_regs_struct as Registers;

    /// How many of the first arguments share a register with the result.
    pub const OVERWRITTEN: usize = 0;

    pub fn arguments(it: &mut Registers) -> [&mut u64; 6] {
        [&mut it.rdi, &mut it.rsi, &mut it.rdx, &mut it.r10, &mut it.r8, &mut it.r9]
    }

    pub fn number_and_stack(it: &Registers) -> (u64, u64) {
        (it.orig_rax, it.rsp)
    }

    pub fn result(it: &Registers) -> u64 {
        it.rax
    }

    pub fn skip(_: Tracee, it: &mut Registers, result: i64) -> std::io::Result<()> {
        (it.orig_rax, it.rax) = (u64::MAX, result as u64);
        Ok(())
    }
}

#[cfg(target_arch = "aarch64")]
mod machine {
    use super::Tracee;
    use libc::user_regs_struct as Registers;

    pub const OVERWRITTEN: usize = 1;
    const NT_ARM_SYSTEM_CALL: usize = 0x404;

    pub fn arguments(it: &mut Registers) -> [&mut u64; 6] {
        let [a, b, c, d, e, f, ..] = &mut it.regs;
        [a, b, c, d, e, f]
    }

    pub fn number_and_stack(it: &Registers) -> (u64, u64) {
        (it.regs[8], it.sp)
    }

    pub fn result(it: &Registers) -> u64 {
        it.regs[0]
    }

    pub fn skip(tracee: Tracee, it: &mut Registers, result: i64) -> std::io::Result<()> {
        it.regs[0] = result as u64;
        tracee.exchange(libc::PTRACE_SETREGSET as _, NT_ARM_SYSTEM_CALL, &mut -1i32)
    }
}

impl Tracee {
    pub fn request(self, request: i64, address: usize, data: usize) -> io::Result<i64> {
        // SAFETY: callers pass either integers, or a pointer to as much as the request reads or writes.
        let result = unsafe { libc::syscall(libc::SYS_ptrace, request, i64::from(self.0), address, data) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
    }

    pub fn resume(self, signal: i32) -> io::Result<()> {
        self.request(libc::PTRACE_CONT as _, 0, signal as usize).map(drop)
    }

    pub fn resume_until_call(self) -> io::Result<()> {
        self.request(libc::PTRACE_SYSCALL as _, 0, 0).map(drop)
    }

    pub fn event_message(self) -> io::Result<i32> {
        let mut message = 0u64;
        self.request(libc::PTRACE_GETEVENTMSG as _, 0, &raw mut message as usize).map(|_| message as i32)
    }

    fn exchange<T>(self, request: i64, set: usize, registers: &mut T) -> io::Result<()> {
        let mut place = libc::iovec { iov_base: std::ptr::from_mut(registers).cast(), iov_len: size_of::<T>() };
        self.request(request, set, &raw mut place as usize).map(drop)
    }

    pub fn call(self) -> io::Result<Call> {
        // SAFETY: the registers are plain integers.
        let mut registers: libc::user_regs_struct = unsafe { std::mem::zeroed() };
        self.exchange(libc::PTRACE_GETREGSET as _, NT_PRSTATUS, &mut registers)?;
        let (number, stack) = machine::number_and_stack(&registers);
        let (arguments, free_from) = (machine::arguments(&mut registers).map(|it| *it), stack - RED_ZONE_BYTES);
        Ok(Call { tracee: self, number: number as i64, arguments, registers, free_from })
    }

    /// Restores the original arguments, after a call that ran with changed ones.
    pub fn restore(self, arguments: Arguments) -> io::Result<()> {
        let mut call = self.call()?;
        call.arguments[machine::OVERWRITTEN..].copy_from_slice(&arguments[machine::OVERWRITTEN..]);
        call.store_registers()
    }

    /// Its bytes from an address on. The kernel reads whole words, and an aligned one never crosses a page's end.
    fn bytes(self, address: u64) -> impl Iterator<Item = io::Result<u8>> {
        let (offset, mut word) = (address as usize % WORD, [0; WORD]);
        (address as usize - offset..)
            .map(move |at| {
                if at % WORD == 0 {
                    let failed = |_| io::Error::from_raw_os_error(libc::EFAULT);
                    self.request(libc::PTRACE_PEEKDATA as _, at, word.as_mut_ptr() as usize).map_err(failed)?;
                }
                Ok(word[at % WORD])
            })
            .enumerate()
            .filter(move |(index, byte)| *index >= offset || byte.is_err())
            .map(|(_, byte)| byte)
    }

    pub fn read(self, address: u64, length: usize) -> io::Result<Vec<u8>> {
        self.bytes(address).take(length).collect()
    }

    pub fn read_text(self, address: u64) -> io::Result<Vec<u8>> {
        self.bytes(address).take_while(|byte| !matches!(byte, Ok(0))).take(libc::PATH_MAX as usize).collect()
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> io::Result<()> {
        for (at, part) in (address..).step_by(WORD).zip(bytes.chunks(WORD)) {
            let mut word = [0; WORD];
            if part.len() < WORD {
                word.copy_from_slice(&self.read(at, WORD)?);
            }
            word[..part.len()].copy_from_slice(part);
            self.request(libc::PTRACE_POKEDATA as _, at as usize, usize::from_ne_bytes(word))?;
        }
        Ok(())
    }

    /// The link in `/proc` to what it has open under this number, or to its working directory.
    pub fn link_to(self, descriptor: i32) -> PathBuf {
        match descriptor {
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.0).into(),
            _ => format!("/proc/{}/fd/{descriptor}", self.0).into(),
        }
    }
}

impl Call {
    /// Points an argument at a copy of these bytes, which ends in a zero.
    pub fn replace(&mut self, index: usize, bytes: &[u8]) -> io::Result<()> {
        let mut padded = bytes.to_vec();
        padded.resize((bytes.len() + 1).next_multiple_of(WORD), 0);
        self.free_from = (self.free_from - padded.len() as u64) / WORD as u64 * WORD as u64;
        self.arguments[index] = self.free_from;
        self.tracee.write(self.free_from, &padded)
    }

    /// Once the call has run.
    pub fn result(&self) -> u64 {
        machine::result(&self.registers)
    }

    fn store_registers(&mut self) -> io::Result<()> {
        machine::arguments(&mut self.registers).into_iter().zip(self.arguments).for_each(|(to, from)| *to = from);
        self.tracee.exchange(libc::PTRACE_SETREGSET as _, NT_PRSTATUS, &mut self.registers)
    }

    /// The thread stops again as the call ends.
    pub fn run_changed(mut self) -> io::Result<()> {
        self.store_registers()?;
        self.tracee.resume_until_call()
    }

    /// The call does not run. A negative result is an error's number.
    pub fn answer(mut self, result: i64) -> io::Result<()> {
        machine::skip(self.tracee, &mut self.registers, result)?;
        self.tracee.exchange(libc::PTRACE_SETREGSET as _, NT_PRSTATUS, &mut self.registers)?;
        self.tracee.resume(0)
    }
}
