//! Memory that a driver's library asks for is never spilled. The driver may pin it for a device to write to, which the
//! kernel refuses for a file's pages.

use crate::sys::{self, File};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

/// How the names of GPU, RDMA and collective libraries begin.
const PINNERS: [&[u8]; 22] = [
    b"libcuda",
    b"libnvidia",
    b"libnccl",
    b"libnvshmem",
    b"libcufile",
    b"libamdhip",
    b"libhsa",
    b"librccl",
    b"libze_",
    b"libtpu",
    b"libibverbs",
    b"librdmacm",
    b"libmlx",
    b"libefa",
    b"libfabric",
    b"libpsm",
    b"libucp",
    b"libucs",
    b"libuct",
    b"libmpi",
    b"libopen-pal",
    b"liburing",
];
const REMEMBERED: usize = 61;

/// A cache of return addresses, each shifted left by one bit that holds the answer.
static KNOWN: [AtomicUsize; REMEMBERED] = [const { AtomicUsize::new(0) }; REMEMBERED];

/// `caller` is a return address. This reads `/proc/self/maps`, since the loader takes a lock that is not safe here.
pub fn may_pin(caller: usize) -> bool {
    let known = &KNOWN[caller % REMEMBERED];
    let entry = known.load(Relaxed);
    if entry >> 1 == caller {
        return entry & 1 == 1;
    }
    let answer = File::open(c"/proc/self/maps", 0).ok().and_then(|maps| maps.find_line(|line| judge(line, caller)));
    answer.inspect(|may_pin| known.store(caller << 1 | usize::from(*may_pin), Relaxed)).unwrap_or(false)
}

fn judge(line: &[u8], caller: usize) -> Option<bool> {
    let mut bounds = sys::words(line).next()?.split(|byte| *byte == b'-').map(|word| sys::number(word, 16));
    let is_here = (bounds.next()??..bounds.next()??).contains(&(caller as u64));
    let name = line.rsplit(|byte| *byte == b'/').next()?;
    is_here.then(|| PINNERS.iter().any(|pinner| name.starts_with(pinner)))
}

/// Exports `$name`, which calls `$with_caller` with its return address as one more argument.
macro_rules! export_with_caller {
    ($name:ident, $with_caller:path, 3) => {
        export_with_caller!(@ $name, $with_caller, "mov rcx, [rsp]; jmp {}", "mov x3, x30; b {}");
    };
    ($name:ident, $with_caller:path, 2) => {
        export_with_caller!(@ $name, $with_caller, "mov rdx, [rsp]; jmp {}", "mov x2, x30; b {}");
    };
    ($name:ident, $with_caller:path, 6) => {
        export_with_caller!(@ $name, $with_caller,
            "push [rsp]; .cfi_adjust_cfa_offset 8; call {}; pop rcx; .cfi_adjust_cfa_offset -8; ret",
            "mov x6, x30; b {}");
    };
    (@ $name:ident, $with_caller:path, $x86_64:literal, $aarch64:literal) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            core::arch::naked_asm!(".cfi_startproc", $x86_64, ".cfi_endproc", sym $with_caller);
            #[cfg(target_arch = "aarch64")]
            core::arch::naked_asm!(".cfi_startproc", $aarch64, ".cfi_endproc", sym $with_caller);
        }
    };
}
pub(crate) use export_with_caller;
