// Row-major GEMM on cuBLAS, with float32 accumulation.
#ifndef TF_NLM_CUDA_BLAS_H_
#define TF_NLM_CUDA_BLAS_H_

#include "custom_ops/cross_entropy.h"

namespace tf_nlm::cuda {

struct Matrix {
  const void* data;
  DataType dtype;
  int64_t row_count;
  int64_t column_count;
  int64_t row_stride;
  bool is_transposed = false;

  Matrix Transpose() const {
    return {data, dtype, column_count, row_count, row_stride, !is_transposed};
  }
};

// out = alpha a b + beta out, with `alpha` and `beta` in device memory. Returns null on success, or
// else an error message.
const char* Gemm(void* stream, bool allow_tf32, const float* alpha, Matrix a, Matrix b,
                 const float* beta, Matrix out);

}  // namespace tf_nlm::cuda

#endif  // TF_NLM_CUDA_BLAS_H_
