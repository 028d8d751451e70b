// cuBLAS's matmuls only note a launch: the operator that calls them computes the values. The
// descriptors of cuBLASLt need no card, and stay the library's own.
#include <cublasLt.h>

#include "tests/simulator/runtime/launches.h"
#include "tests/simulator/runtime/machine.h"
#include "tests/simulator/runtime/memory.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_HOST;
};

namespace ballast::simulator {
namespace {

cublasStatus_t NoteMatmul(cudaStream_t stream) {
  OperatorScope::NoteLaunch("of cuBLAS", stream);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t Assign(T& to, T value) {
  to = value;
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

// Under another name in C++, since the arguments after the handle are left out.
#define BALLAST_GEMM(name)                                          \
  cublasStatus_t Simulated##name(cublasHandle_t handle) asm(#name); \
  cublasStatus_t Simulated##name(cublasHandle_t handle) { return NoteMatmul(handle->stream); }

BALLAST_GEMM(cublasGemmEx)
BALLAST_GEMM(cublasSgemmEx)
BALLAST_GEMM(cublasSgemm_v2)
BALLAST_GEMM(cublasDgemm_v2)
BALLAST_GEMM(cublasGemmStridedBatchedEx)
BALLAST_GEMM(cublasSgemmStridedBatched)
BALLAST_GEMM(cublasDgemmStridedBatched)
BALLAST_GEMM(cublasSgemv_v2)
BALLAST_GEMM(cublasDgemv_v2)
BALLAST_GEMM(cublasDotEx)
BALLAST_GEMM(cublasSdot_v2)
BALLAST_GEMM(cublasDdot_v2)
BALLAST_GEMM(cublasStrsm_v2)
BALLAST_GEMM(cublasStrsmBatched)

extern "C" {

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  if (!Reserve(CurrentDevice(), 0)) return CUBLAS_STATUS_ALLOC_FAILED;
  return Assign(*handle, new cublasContext);
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t, void*, size_t) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  return Assign(handle->stream, stream);
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return Assign(handle->math, mode);
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* mode) {
  return Assign(*mode, handle->math);
}

cublasStatus_t cublasSetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t mode) {
  return Assign(handle->pointers, mode);
}

cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t* mode) {
  return Assign(*mode, handle->pointers);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* count) {
  results[0] = {};
  return Assign(*count, 1);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*,
                              cublasLtMatrixLayout_t, const void*, cublasLtMatrixLayout_t,
                              const void*, const void*, cublasLtMatrixLayout_t, void*,
                              cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t*, void*, size_t,
                              cudaStream_t stream) {
  return NoteMatmul(stream);
}

}  // extern "C"
}  // namespace ballast::simulator
