//! A stand-in GPU. Preloaded, it takes the place of the CUDA runtime and driver, cuBLAS, cuDNN, NCCL and NVML, so that
//! PyTorch's real dispatch, caching allocator and errors run with no device. `docs/standin.md` has its limits.

#![cfg(target_os = "linux")]
#![allow(non_snake_case, reason = "the functions have NVIDIA's names")]

#[macro_use]
mod export;
#[macro_use]
mod kernels;

mod accounts;
mod capture;
mod context;
mod context_memory;
mod cublas;
mod cudnn;
mod cusparse;
mod graphs;
mod machine;
mod memory;
mod nccl;
mod notes;
mod nvml;
mod pools;
mod properties;
mod rehearsal;
mod sharing;
mod streams;
mod system;
mod unanswered;
mod virtual_memory;
