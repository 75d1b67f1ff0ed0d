// A minimal CUDA emulation that runs custom_ops/cuda on a CPU: blocks run sequentially, with one OS
// thread per CUDA thread. It checks indexing, alignment, barriers and cuBLAS arguments, but not GPU
// speed or rounding. Include it before kernels.cu.
#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <pthread.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(block_size)
#define __stcs(dst, value) (*(dst) = (value))
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)

inline thread_local uint3 threadIdx, blockIdx;
inline uint3 blockDim, gridDim;
inline pthread_barrier_t block_barrier, warp_barriers[32];

inline void __syncthreads() { pthread_barrier_wait(&block_barrier); }

inline float __shfl_xor_sync(unsigned, float value, int offset) {
  static float lanes[1024];
  lanes[threadIdx.x] = value;
  pthread_barrier_wait(&warp_barriers[threadIdx.x / 32]);
  value = lanes[threadIdx.x ^ offset];
  pthread_barrier_wait(&warp_barriers[threadIdx.x / 32]);
  return value;
}

inline void EmulateLaunch(unsigned grid_size, unsigned block_size,
                          const std::function<void()>& kernel) {
  blockDim.x = block_size;
  gridDim.x = grid_size;
  pthread_barrier_t block_end_barrier;
  pthread_barrier_init(&block_end_barrier, nullptr, block_size);
  pthread_barrier_init(&block_barrier, nullptr, block_size);
  for (pthread_barrier_t& barrier : warp_barriers) pthread_barrier_init(&barrier, nullptr, 32);
  std::vector<std::thread> threads;
  for (unsigned thread = 0; thread < block_size; ++thread) {
    threads.emplace_back([&, thread] {
      threadIdx.x = thread;
      for (blockIdx.x = 0; blockIdx.x < grid_size; ++blockIdx.x) {
        kernel();
        pthread_barrier_wait(&block_end_barrier);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

extern "C" {

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "CUDA error"; }
cudaError_t cudaMemsetAsync(void* buffer, int value, size_t bytes, cudaStream_t) {
  std::memset(buffer, value, bytes);
  return cudaSuccess;
}

cublasStatus_t cublasCreate(cublasHandle_t*) { return CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetStream(cublasHandle_t, cudaStream_t) { return CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetPointerMode(cublasHandle_t, cublasPointerMode_t) {
  return CUBLAS_STATUS_SUCCESS;
}
const char* cublasGetStatusString(cublasStatus_t) { return "invalid cuBLAS arguments"; }

// Column-major, with the argument validation of cuBLAS.
cublasStatus_t cublasGemmEx(cublasHandle_t, cublasOperation_t a_op, cublasOperation_t b_op, int m,
                            int n, int k, const void* alpha, const void* a, cudaDataType a_type,
                            int lda, const void* b, cudaDataType b_type, int ldb, const void* beta,
                            void* c, cudaDataType c_type, int ldc, cublasComputeType_t,
                            cublasGemmAlgo_t) {
  if (lda < (a_op ? k : m) || ldb < (b_op ? n : k) || ldc < m || a_type != b_type ||
      (c_type != a_type && c_type != CUDA_R_32F)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const auto load = [](const void* data, cudaDataType type, int64_t offset) -> float {
    if (type == CUDA_R_32F) return static_cast<const float*>(data)[offset];
    if (type == CUDA_R_16F) return static_cast<const __half*>(data)[offset];
    return static_cast<const __nv_bfloat16*>(data)[offset];
  };
  const float alpha_value = *static_cast<const float*>(alpha),
              beta_value = *static_cast<const float*>(beta);
  for (int64_t j = 0; j < n; ++j) {
    for (int64_t i = 0; i < m; ++i) {
      double sum = 0;
      for (int64_t p = 0; p < k; ++p) {
        sum += load(a, a_type, a_op ? p + i * lda : i + p * lda) *
               load(b, b_type, b_op ? j + p * ldb : p + j * ldb);
      }
      const int64_t offset = i + j * ldc;
      const float value =
          alpha_value * sum + (beta_value == 0 ? 0 : beta_value * load(c, c_type, offset));
      if (c_type == CUDA_R_32F) static_cast<float*>(c)[offset] = value;
      if (c_type == CUDA_R_16F) static_cast<__half*>(c)[offset] = value;
      if (c_type == CUDA_R_16BF) static_cast<__nv_bfloat16*>(c)[offset] = value;
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
