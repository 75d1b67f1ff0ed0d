#include "custom_ops/cuda/blas.h"

#include <cublas_v2.h>

#include <map>

namespace tf_nlm::cuda {
namespace {

cudaDataType GetCudaDataType(Matrix matrix) {
  if (matrix.dtype == DataType::kFloat32) return CUDA_R_32F;
  return matrix.dtype == DataType::kBfloat16 ? CUDA_R_16BF : CUDA_R_16F;
}

cublasOperation_t GetCublasOperation(Matrix matrix) {
  return matrix.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

// Handles are cached because creating one is slow. Each serves one device and one thread at a time.
cublasStatus_t GetCublasHandle(void* stream, cublasHandle_t* handle) {
  thread_local std::map<void*, cublasHandle_t> handles;
  if (const auto iterator = handles.find(stream); iterator != handles.end()) {
    *handle = iterator->second;
    return CUBLAS_STATUS_SUCCESS;
  }
  cublasStatus_t status = cublasCreate(handle);
  if (!status) status = cublasSetStream(*handle, static_cast<cudaStream_t>(stream));
  if (!status) status = cublasSetPointerMode(*handle, CUBLAS_POINTER_MODE_DEVICE);
  if (!status) handles[stream] = *handle;
  return status;
}

}  // namespace

const char* Gemm(void* stream, bool allow_tf32, const float* alpha, Matrix a, Matrix b,
                 const float* beta, Matrix out) {
  cublasHandle_t handle;
  cublasStatus_t status = GetCublasHandle(stream, &handle);
  if (status) return "failed to initialize cuBLAS";
  const bool use_tf32 = allow_tf32 && a.dtype == DataType::kFloat32;
  // cuBLAS is column-major, so this computes out^T = b^T a^T.
  status = cublasGemmEx(
      handle, GetCublasOperation(b), GetCublasOperation(a), out.column_count, out.row_count,
      a.column_count, alpha, b.data, GetCudaDataType(b), b.row_stride, a.data, GetCudaDataType(a),
      a.row_stride, beta, const_cast<void*>(out.data), GetCudaDataType(out), out.row_stride,
      use_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  return status ? cublasGetStatusString(status) : nullptr;
}

}  // namespace tf_nlm::cuda
