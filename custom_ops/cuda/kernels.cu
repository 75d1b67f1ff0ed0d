// One thread block per token. The linear cross-entropy computes a chunk's logits with cuBLAS,
// overwrites them with their gradient, and derives the three input gradients by GEMM.
#include <cuda_runtime.h>

#include <algorithm>
#include <climits>

#include "custom_ops/cuda/blas.h"
#include "custom_ops/cuda/kernels.h"
#include "custom_ops/cuda/row_softmax.cuh"

#define TF_NLM_RETURN_IF_FAILED(call) \
  if (const char* error = (call)) return error

namespace tf_nlm::cuda {
namespace {

template <typename T>
__global__ void __launch_bounds__(kMaxBlockSize)
    SoftmaxCrossEntropyKernel(SoftmaxCrossEntropyParams params, float* losses, T* grad_logits) {
  const int64_t token = blockIdx.x, label = params.labels[token];
  const T* row = static_cast<const T*>(params.logits) + token * params.vocab_size;
  if (grad_logits) grad_logits += token * params.vocab_size;
  if (label == params.options.ignore_class) {
    if (threadIdx.x == 0) losses[token] = 0;
    if (grad_logits) ZeroRow(grad_logits, params.vocab_size);
    return;
  }
  ComputeRowCrossEntropy<T>(row, nullptr, params.vocab_size, label, params.options,
                            params.GetProvisionalLossScale(), losses + token, grad_logits);
}

template <typename T>
__global__ void __launch_bounds__(kMaxBlockSize)
    RescaleSoftmaxGradientKernel(SoftmaxCrossEntropyParams params, const float* loss_weights,
                                 T* grad_logits) {
  // Grid-stride loop: most rows need no rescaling, so launching blocks dominates the cost.
  for (int64_t token = blockIdx.x; token < params.token_count; token += gridDim.x) {
    const float rescale_factor = params.GetRescaleFactor(token, loss_weights);
    if (rescale_factor == 1 && grad_logits == params.logits) continue;
    const int64_t offset = token * params.vocab_size;
    MapRow<T>(static_cast<const T*>(params.logits) + offset, nullptr, params.vocab_size,
              grad_logits + offset, [&](float value) { return value * rescale_factor; });
  }
}

// cuBLAS reads alpha and beta from device memory, so the host never synchronizes on `grad_scale`.
struct GemmScalars {
  float zero;
  float one;
  // The gradient of the logits is stored divided by this scale. Otherwise the weights of a mean
  // times small probabilities would underflow in float16.
  float grad_scale;
};

template <typename T>
struct ChunkBuffers {
  int64_t start;   // Index of the chunk's first token.
  int64_t stride;  // Row stride of `logits`.
  T* logits;       // [chunk_size, stride]
  T* hidden;       // [chunk_size, hidden_size]
  T* ones;         // [chunk_size]
  T* bias;         // [vocab_size], with the dtype and alignment of `logits`
  GemmScalars* scalars;
};

// Writes the bias and the GEMM scalars, which all chunks share.
template <typename T>
__global__ void __launch_bounds__(kMaxBlockSize)
    InitializeWorkspaceKernel(LinearCrossEntropyParams params, ChunkBuffers<T> chunk) {
  const int64_t class_id = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (class_id < params.vocab_size) chunk.bias[class_id] = static_cast<T>(params.bias[class_id]);
  if (blockIdx.x > 0) return;
  SoftmaxState state;  // Only its maximum is used.
  for (int64_t token = threadIdx.x; token < params.token_count; token += blockDim.x) {
    state.max = fmaxf(state.max, fabsf(params.loss_weights[token]));
  }
  const float max_weight = BlockReduce(state).max;
  if (threadIdx.x == 0) {
    GemmScalars scalars;
    scalars.zero = 0;
    scalars.one = 1;
    scalars.grad_scale = max_weight > 0 ? max_weight / 1024 : 1;
    *chunk.scalars = scalars;
  }
}

// Copies the hidden states and zeroes ignored rows, where 0 * NaN would corrupt `grad_embeddings`.
template <typename T>
__global__ void __launch_bounds__(kMaxBlockSize)
    CopyHiddenKernel(LinearCrossEntropyParams params, ChunkBuffers<T> chunk) {
  const int64_t slot = blockIdx.x, token = chunk.start + slot;
  const T* src = static_cast<const T*>(params.hidden) + token * params.hidden_size;
  T* dst = chunk.hidden + slot * params.hidden_size;
  if (threadIdx.x == 0) chunk.ones[slot] = static_cast<T>(1.0f);
  if (params.labels[token] == params.options.ignore_class) return ZeroRow(dst, params.hidden_size);
  for (int64_t i = threadIdx.x; i < params.hidden_size; i += blockDim.x) dst[i] = src[i];
}

template <typename T>
__global__ void __launch_bounds__(kMaxBlockSize)
    ChunkCrossEntropyKernel(LinearCrossEntropyParams params, ChunkBuffers<T> chunk,
                            bool requires_gradient) {
  const int64_t slot = blockIdx.x, token = chunk.start + slot, label = params.labels[token];
  T* row = chunk.logits + slot * chunk.stride;
  if (label == params.options.ignore_class) {
    if (threadIdx.x == 0) params.losses[token] = 0;
    return;  // Its hidden state is zero, so its logits already equal its zero gradient.
  }
  ComputeRowCrossEntropy<T>(row, chunk.bias, params.vocab_size, label, params.options,
                            params.loss_weights[token] / chunk.scalars->grad_scale,
                            params.losses + token, requires_gradient ? row : nullptr);
}

const char* GetErrorMessage(cudaError_t error) {
  return error ? cudaGetErrorString(error) : nullptr;
}

constexpr int kMinBlockSize = 128;

// Long rows get large blocks, so that few rows are in flight and they stay in cache between the two
// passes. Short rows get small blocks, so that each thread has several loads to overlap.
template <typename T>
int GetBlockSize(int64_t vocab_size) {
  int block_size = kMinBlockSize;
  while (block_size < kMaxBlockSize && block_size * 128 < vocab_size * int64_t{sizeof(T)}) {
    block_size *= 2;
  }
  return block_size;
}

template <typename... Parameters, typename... Arguments>
const char* Launch(void (*kernel)(Parameters...), int64_t grid_size, int block_size, void* stream,
                   Arguments... arguments) {
  if (grid_size == 0) return nullptr;
  if (grid_size > INT_MAX) return "token_count must be less than 2^31";
#ifdef __CUDACC__
  kernel<<<grid_size, block_size, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
#else
  EmulateLaunch(grid_size, block_size, [&] { kernel(arguments...); });  // See tests/native.
#endif
  return GetErrorMessage(cudaGetLastError());
}

// Column offsets are 32-bit; row offsets are 64-bit.
const char* CheckRowSize(int64_t size) {
  return size > 1 << 30 ? "vocab_size and hidden_size must be at most 2^30" : nullptr;
}

// Calls function(T()), where T is the C++ type of `dtype`.
template <typename Function>
const char* DispatchDataType(DataType dtype, Function function) {
  if (dtype == DataType::kFloat32) return function(float());
  return dtype == DataType::kBfloat16 ? function(__nv_bfloat16()) : function(__half());
}

int64_t RoundUp(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// Byte offsets of the chunk's buffers in the workspace.
struct WorkspaceLayout {
  WorkspaceLayout(const LinearCrossEntropyParams& params, int64_t token_count)
      : stride(RoundUp(params.vocab_size, 64)) {
    const int64_t element_bytes = params.dtype == DataType::kFloat32 ? 4 : 2;
    hidden = RoundUp(token_count * stride * element_bytes, 256);
    ones = hidden + RoundUp(token_count * params.hidden_size * element_bytes, 256);
    bias = ones + RoundUp(token_count * element_bytes, 256);
    scalars = bias + RoundUp(stride * element_bytes, 256);
    end = scalars + sizeof(GemmScalars);
  }
  int64_t stride;  // Aligned, so that cuBLAS uses tensor cores for any `vocab_size`.
  int64_t hidden, ones, bias, scalars, end;
};

template <typename T>
const char* LinearCrossEntropy(void* stream, const LinearCrossEntropyParams& params,
                               int64_t chunk_size, char* workspace, bool allow_tf32) {
  const WorkspaceLayout layout(params, chunk_size);
  ChunkBuffers<T> chunk{};
  chunk.stride = layout.stride;
  chunk.logits = reinterpret_cast<T*>(workspace);
  chunk.hidden = reinterpret_cast<T*>(workspace + layout.hidden);
  chunk.ones = reinterpret_cast<T*>(workspace + layout.ones);
  chunk.bias = reinterpret_cast<T*>(workspace + layout.bias);
  chunk.scalars = reinterpret_cast<GemmScalars*>(workspace + layout.scalars);
  TF_NLM_RETURN_IF_FAILED(Launch(InitializeWorkspaceKernel<T>,
                                 RoundUp(params.vocab_size, kMinBlockSize) / kMinBlockSize,
                                 kMinBlockSize, stream, params, chunk));
  const float* zero = &chunk.scalars->zero;
  const float* one = &chunk.scalars->one;
  const float* grad_scale = &chunk.scalars->grad_scale;
  const auto gemm = [&](const float* alpha, Matrix a, Matrix b, const float* beta, Matrix out) {
    return Gemm(stream, allow_tf32, alpha, a, b, beta, out);
  };
  const int64_t vocab_size = params.vocab_size, hidden_size = params.hidden_size;
  // cuBLAS is several times slower on dimensions that are not multiples of 8, so the last
  // vocab_size % 8 classes get separate GEMMs.
  const int64_t boundaries[] = {0, vocab_size < 8 ? vocab_size : vocab_size / 8 * 8, vocab_size};
  const auto for_each_vocab_slice = [&](int64_t token_count, auto function) -> const char* {
    for (int i = 0; i < 2 && boundaries[i] < vocab_size; ++i) {
      const int64_t start = boundaries[i], count = boundaries[i + 1] - start;
      const T* slice = static_cast<const T*>(params.embeddings) + start * hidden_size;
      TF_NLM_RETURN_IF_FAILED(
          function(start, Matrix{slice, params.dtype, count, hidden_size, hidden_size},
                   Matrix{chunk.logits + start, params.dtype, token_count, count, chunk.stride}));
    }
    return nullptr;
  };

  for (; chunk.start < params.token_count; chunk.start += chunk_size) {
    const int64_t token_count = std::min(chunk_size, params.token_count - chunk.start);
    const Matrix hidden = {chunk.hidden, params.dtype, token_count, hidden_size, hidden_size};
    const auto forward = [&](int64_t, Matrix embeddings, Matrix logits) {
      return gemm(one, hidden, embeddings.Transpose(), zero, logits);
    };
    const auto backward = [&](int64_t start, Matrix embeddings, Matrix logits) -> const char* {
      const float* beta = chunk.start == 0 ? zero : one;
      if (float* out = params.grad_hidden) {
        const Matrix grad_slice = {out + chunk.start * hidden_size, DataType::kFloat32, token_count,
                                   hidden_size, hidden_size};
        TF_NLM_RETURN_IF_FAILED(
            gemm(grad_scale, logits, embeddings, start == 0 ? zero : one, grad_slice));
      }
      if (float* out = params.grad_embeddings) {
        const Matrix grad_slice = {out + start * hidden_size, DataType::kFloat32,
                                   embeddings.row_count, hidden_size, hidden_size};
        TF_NLM_RETURN_IF_FAILED(gemm(grad_scale, logits.Transpose(), hidden, beta, grad_slice));
      }
      if (float* out = params.grad_bias) {
        const Matrix ones = {chunk.ones, params.dtype, 1, token_count, RoundUp(token_count, 64)};
        const Matrix grad_slice = {out + start, DataType::kFloat32, 1, embeddings.row_count,
                                   chunk.stride};
        TF_NLM_RETURN_IF_FAILED(gemm(grad_scale, ones, logits, beta, grad_slice));
      }
      return nullptr;
    };
    TF_NLM_RETURN_IF_FAILED(
        Launch(CopyHiddenKernel<T>, token_count, kMinBlockSize, stream, params, chunk));
    TF_NLM_RETURN_IF_FAILED(for_each_vocab_slice(token_count, forward));
    TF_NLM_RETURN_IF_FAILED(Launch(ChunkCrossEntropyKernel<T>, token_count,
                                   GetBlockSize<T>(vocab_size), stream, params, chunk,
                                   params.RequiresGradient()));
    TF_NLM_RETURN_IF_FAILED(for_each_vocab_slice(token_count, backward));
  }
  return nullptr;
}

const char* FillZeros(void* stream, float* values, int64_t count) {
  if (!values) return nullptr;
  return GetErrorMessage(cudaMemsetAsync(values, 0, count * 4, static_cast<cudaStream_t>(stream)));
}

}  // namespace

const char* tf_nlm_softmax_cross_entropy(void* stream, const SoftmaxCrossEntropyParams* params,
                                         float* losses, void* grad_logits) {
  TF_NLM_RETURN_IF_FAILED(CheckRowSize(params->vocab_size));
  return DispatchDataType(params->dtype, [&](auto type) {
    using T = decltype(type);
    return Launch(SoftmaxCrossEntropyKernel<T>, params->token_count,
                  GetBlockSize<T>(params->vocab_size), stream, *params, losses,
                  static_cast<T*>(grad_logits));
  });
}

const char* tf_nlm_rescale_softmax_gradient(void* stream, const SoftmaxCrossEntropyParams* params,
                                            const float* loss_weights, void* grad_logits) {
  TF_NLM_RETURN_IF_FAILED(CheckRowSize(params->vocab_size));
  return DispatchDataType(params->dtype, [&](auto type) {
    using T = decltype(type);
    return Launch(RescaleSoftmaxGradientKernel<T>, std::min<int64_t>(params->token_count, 4096),
                  kMinBlockSize, stream, *params, loss_weights, static_cast<T*>(grad_logits));
  });
}

int64_t tf_nlm_get_chunk_size(const LinearCrossEntropyParams* params) {
  // Each chunk reads and writes all of `grad_embeddings`; kMinChunkSize tokens amortize that.
  constexpr int64_t kMinChunkSize = 1536, kTargetLogitCount = int64_t{1} << 25;
  const int64_t max_chunk_size =
      std::max(kMinChunkSize, kTargetLogitCount / params->vocab_size / 128 * 128);
  return std::clamp<int64_t>(params->token_count, 1, max_chunk_size);
}

int64_t tf_nlm_get_workspace_bytes(const LinearCrossEntropyParams* params, int64_t chunk_size) {
  return WorkspaceLayout(*params, chunk_size).end;
}

const char* tf_nlm_linear_cross_entropy(void* stream, const LinearCrossEntropyParams* params,
                                        int64_t chunk_size, void* workspace, bool allow_tf32) {
  TF_NLM_RETURN_IF_FAILED(CheckRowSize(std::max(params->vocab_size, params->hidden_size)));
  if (params->token_count == 0) {
    TF_NLM_RETURN_IF_FAILED(FillZeros(stream, params->grad_bias, params->vocab_size));
    return FillZeros(stream, params->grad_embeddings, params->vocab_size * params->hidden_size);
  }
  return DispatchDataType(params->dtype, [&](auto type) {
    return LinearCrossEntropy<decltype(type)>(stream, *params, chunk_size,
                                              static_cast<char*>(workspace), allow_tf32);
  });
}

}  // namespace tf_nlm::cuda
