//! Kernels, built in or compiled at run time. They are loaded and launched, and do nothing.

use crate::context_memory::Part;
use crate::export::{Out, Status, put, refusal};
use crate::machine::MACHINE;
use crate::rehearsal::values;
use crate::{context, graphs, system};
use std::ffi::c_int;

const MAX_THREADS: c_int = 1024;
const REGISTERS: c_int = 32;
const BLOCKS_PER_MULTIPROCESSOR: c_int = 2;
const NVIDIAS_LIBRARIES: [&str; 9] =
    ["libcudart", "libcublas", "libcudnn", "libcufft", "libcusolver", "libcusparse", "libcupti", "libnv", "libnccl"];

/// The start of `cudaFuncAttributes`.
#[repr(C)]
struct Attributes {
    shared_constant_and_local_bytes: [usize; 3],
    max_threads: c_int,
    registers: c_int,
    ptx_and_binary_versions: [c_int; 2],
}

/// A grid's or a block's extent, which the runtime takes by value.
#[repr(C)]
struct Extent([u32; 3]);

/// The compute capability of the code that a device runs. A build has code for few capabilities, and a device takes the
/// nearest one below its own. CUB fails if it is told of one that it was not built for.
fn compiled_for(capability: c_int) -> c_int {
    match capability {
        86..90 => 86,
        90.. => capability / 10 * 10,
        _ => capability,
    }
}

/// Calls that only queue a kernel.
macro_rules! launch {
    ($($name:ident)*) => { export! { $(fn $name() { $crate::kernels::launch_unseen() })* } };
}

/// For a kernel whose parameters are not looked at.
pub fn launch_unseen() -> Result<(), Status> {
    graphs::count_node();
    context::require(context::current()?, Part::Kernels)
}

fn launch(parameters: usize) -> Result<(), Status> {
    values::on_launch(parameters);
    launch_unseen()
}

export!(
    fn __cudaLaunchKernel(_: usize, _: Extent, _: Extent, parameters: usize) {
        launch(parameters)
    }
    fn cudaLaunchKernel(_: usize, _: Extent, _: Extent, parameters: usize) {
        launch(parameters)
    }
    fn cudaLaunchKernelExC(_: usize, _: usize, parameters: usize) {
        launch(parameters)
    }
    fn cuLaunchKernel(_: usize, _: u32, _: u32, _: u32, _: u32, _: u32, _: u32, _: u32, _: usize, parameters: usize) {
        launch(parameters)
    }
    fn cuLaunchKernelEx(_: usize, _: usize, parameters: usize) {
        launch(parameters)
    }

    fn cudaFuncGetAttributes(out: Out<Attributes>) {
        let (shared_constant_and_local_bytes, ptx_and_binary_versions) =
            ([0; 3], [compiled_for(MACHINE.capability); 2]);
        put(
            out,
            Attributes {
                shared_constant_and_local_bytes,
                max_threads: MAX_THREADS,
                registers: REGISTERS,
                ptx_and_binary_versions,
            },
        )
    }
    fn cuFuncGetAttribute(out: Out<c_int>, attribute: c_int) {
        put(out, [MAX_THREADS, 0, 0, 0, REGISTERS].get(attribute as usize).copied().unwrap_or(0))
    }
    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor(out: Out<c_int>) {
        put(out, BLOCKS_PER_MULTIPROCESSOR)
    }
    fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(out: Out<c_int>) {
        put(out, BLOCKS_PER_MULTIPROCESSOR)
    }
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(out: Out<c_int>) {
        put(out, BLOCKS_PER_MULTIPROCESSOR)
    }
    fn cuOccupancyMaxActiveClusters(out: Out<c_int>) {
        put(out, BLOCKS_PER_MULTIPROCESSOR)
    }
    fn cudaOccupancyMaxActiveClusters(out: Out<c_int>) {
        put(out, BLOCKS_PER_MULTIPROCESSOR)
    }
    fn cudaDeviceGetLimit(out: Out<usize>) {
        put(out, 0)
    }
    fn cuCtxGetLimit(out: Out<usize>) {
        put(out, 0)
    }
);

create!(__cudaGetKernel cudaGetKernel cudaGetFuncBySymbol cudaLibraryLoadData cudaLibraryLoadFromFile cudaLibraryGetKernel
    cuModuleLoad cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary cuModuleGetFunction cuLibraryLoadData
    cuLibraryLoadFromFile cuLibraryGetKernel cuLibraryGetModule cuKernelGetFunction);
launch!(memwarden_launch cudaLaunchCooperativeKernel cuLaunchCooperativeKernel);
succeed!(cudaFuncSetAttribute cudaFuncSetCacheConfig cudaKernelSetAttributeForDevice cudaLibraryUnload cuFuncSetAttribute
    cuFuncSetCacheConfig cuKernelSetAttribute cuKernelSetCacheConfig cuModuleUnload cuLibraryUnload
    cuTensorMapEncodeTiled cuTensorMapEncodeIm2col cuTensorMapReplaceAddress);

export!(
    /// CUDA's runtime needs the driver's private tables, so a copy of it that is built into a library can't start.
    /// NVIDIA's own libraries look for them too, and either do without or are refused by another name.
    fn cuGetExportTable() {
        let caller = system::caller();
        match caller.rsplit('/').next().filter(|it| !NVIDIAS_LIBRARIES.iter().any(|own| it.starts_with(own))) {
            Some(file) => Err(refusal(&format!("the CUDA runtime that is built into {file}"), context::NOT_SUPPORTED)),
            None => Err(context::NOT_SUPPORTED),
        }
    }
);
alias! { cuKernelGetAttribute = cuFuncGetAttribute }
