//! cuBLAS. PyTorch takes its workspaces from the caching allocator, so they are counted there.

use crate::context;
use crate::export::{Out, put};
use std::ffi::c_int;

/// `cublasLtMatmulHeuristicResult_t`. All zeros is an algorithm that works, with no workspace of its own.
type Heuristic = [u64; 12];

export!(
    fn cublasLtMatmulAlgoGetHeuristic(
        _: usize,
        _: usize,
        _: usize,
        _: usize,
        _: usize,
        _: usize,
        _: usize,
        _: c_int,
        first: Out<Heuristic>,
        count: Out<c_int>,
    ) {
        put(first, Heuristic::default()).and(put(count, 1))
    }
    fn cublasCreate_v2(out: Out<usize>) {
        const ALLOCATION_FAILED: c_int = 3;
        context::create_handle(out).map_err(|_| ALLOCATION_FAILED)
    }
    fn cublasGetMathMode(_: usize, out: Out<c_int>) {
        put(out, 0)
    }
    fn cublasGetPointerMode_v2(_: usize, out: Out<c_int>) {
        put(out, 0)
    }
);

create!(cublasLtCreate cublasLtMatmulDescCreate cublasLtMatmulPreferenceCreate
    cublasLtMatrixLayoutCreate);
succeed!(cublasDestroy_v2 cublasSetMathMode cublasSetPointerMode_v2 cublasSetSmCountTarget cublasSetStream_v2
    cublasSetWorkspace_v2 cublasLtDestroy cublasLtMatmulDescDestroy cublasLtMatmulDescSetAttribute
    cublasLtMatmulPreferenceDestroy cublasLtMatmulPreferenceSetAttribute cublasLtMatrixLayoutDestroy
    cublasLtMatrixLayoutSetAttribute);
launch!(cublasLtMatmul cublasGemmEx cublasGemmStridedBatchedEx cublasGemmBatchedEx cublasSgemmEx cublasDotEx
    cublasHgemm cublasSgemm_v2 cublasDgemm_v2 cublasCgemm_v2 cublasZgemm_v2 cublasSgemv_v2 cublasDgemv_v2 cublasCgemv_v2
    cublasZgemv_v2 cublasSgemmStridedBatched cublasDgemmStridedBatched cublasCgemmStridedBatched
    cublasZgemmStridedBatched cublasSdot_v2 cublasDdot_v2 cublasCdotc_v2 cublasCdotu_v2 cublasZdotc_v2 cublasZdotu_v2);

const NOT_SUPPORTED: c_int = 15;
// These are refused, since the real library would take the stand-in's handle for one of its own.
refuse!(NOT_SUPPORTED; cublasStrsm_v2 cublasDtrsm_v2 cublasCtrsm_v2 cublasZtrsm_v2 cublasStrsmBatched cublasDtrsmBatched
    cublasCtrsmBatched cublasZtrsmBatched cublasSgelsBatched cublasDgelsBatched cublasCgelsBatched cublasZgelsBatched
    cublasSgeqrfBatched cublasDgeqrfBatched cublasCgeqrfBatched cublasZgeqrfBatched cublasSgetrfBatched
    cublasDgetrfBatched cublasCgetrfBatched cublasZgetrfBatched cublasSgetrsBatched cublasDgetrsBatched
    cublasCgetrsBatched cublasZgetrsBatched cublasLtMatmulAlgoCheck cublasLtMatmulAlgoInit
    cublasLtMatmulAlgoConfigGetAttribute cublasLtMatmulAlgoConfigSetAttribute);
// These are refused, since each starts a library that has no stand-in, and that would fail without saying why.
refuse!(1; cusparseLtInit cusolverDnCreate cusolverSpCreate cufftCreate curandCreateGenerator);
