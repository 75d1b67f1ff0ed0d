// Online softmax and cross-entropy of one row of logits per thread block.
#ifndef TF_NLM_CUDA_ROW_SOFTMAX_CUH_
#define TF_NLM_CUDA_ROW_SOFTMAX_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <cstring>
#include <type_traits>

#include "custom_ops/cross_entropy.h"

namespace tf_nlm::cuda {

constexpr int kWarpSize = 32;
constexpr int kMaxBlockSize = 1024;
constexpr int kLoadsInFlight = 8;  // Packets that a thread loads before it uses the first.

// Requires x <= 0. __expf takes three more instructions to handle subnormal results.
__device__ inline float Exp(float x) {
#ifdef __CUDACC__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
#else
  return expf(x);
#endif
}

// Converts two packed 16-bit values at once, in at most one instruction each.
__device__ inline float2 ConvertToFloat32(__nv_bfloat16, uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}
__device__ inline float2 ConvertToFloat32(__half, uint32_t pair) {
  return __half22float2(__half2_raw{uint16_t(pair), uint16_t(pair >> 16)});
}
__device__ inline __nv_bfloat162 ConvertFromFloat32(__nv_bfloat16, float2 pair) {
  return __float22bfloat162_rn(pair);
}
__device__ inline __half2 ConvertFromFloat32(__half, float2 pair) {
  return __float22half2_rn(pair);
}

// A 16-byte vector of a row's elements, or a single element.
template <typename T, int kCount>
struct Packet {
  static constexpr int kSize = kCount;
  std::conditional_t<kCount == 1, T, uint4> bits;

  __device__ static Packet Load(const T* src) {
    return {*reinterpret_cast<const decltype(bits)*>(src)};
  }

  __device__ void Unpack(float (&values)[kCount]) const {
    if constexpr (kCount == 1) {
      values[0] = static_cast<float>(bits);
    } else if constexpr (sizeof(T) == 4) {
      memcpy(values, &bits, sizeof bits);
    } else {
      const float2 pairs[] = {ConvertToFloat32(T(), bits.x), ConvertToFloat32(T(), bits.y),
                              ConvertToFloat32(T(), bits.z), ConvertToFloat32(T(), bits.w)};
      memcpy(values, pairs, sizeof pairs);
    }
  }

  __device__ static void Store(const float (&values)[kCount], T* dst) {
    if constexpr (kCount == 1) {
      *dst = static_cast<T>(values[0]);
    } else {
      uint4 bits;
      if constexpr (sizeof(T) == 4) {
        memcpy(&bits, values, sizeof bits);
      } else {
        const auto pair = [&](int i) {
          return ConvertFromFloat32(T(), {values[i], values[i + 1]});
        };
        const decltype(pair(0)) pairs[] = {pair(0), pair(2), pair(4), pair(6)};
        memcpy(&bits, pairs, sizeof bits);
      }
      __stcs(reinterpret_cast<uint4*>(dst),
             bits);  // Streaming store, to keep unread rows in cache.
    }
  }
};

// Calls visit(column, logits) with the packet converted to float32, plus `bias` unless it is null.
template <typename T, int kCount, typename Visitor>
__device__ void VisitPacket(Packet<T, kCount> packet, const T* bias, int column, Visitor& visit) {
  float logits[kCount], bias_values[kCount];
  packet.Unpack(logits);
  if (bias) {
    Packet<T, kCount>::Load(bias + column).Unpack(bias_values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) logits[i] += bias_values[i];
  }
  visit(column, logits);
}

// Partitions a row across the block's threads in 16-byte packets. The unaligned prefix and suffix
// use scalar accesses, as does the whole row if `output` has a different alignment. `bias` must
// have the alignment of `row`. A second pass sets kReverse, because the end of the row is the most
// likely to be in cache.
template <bool kReverse, typename T, typename Visitor>
__device__ void ForEachPacket(const T* row, const T* bias, const T* output, int vocab_size,
                              Visitor visit) {
  using VectorPacket = Packet<T, 16 / sizeof(T)>;
  const auto address = reinterpret_cast<uintptr_t>(row);
  int prefix_size = (16 - address % 16) % 16 / sizeof(T);
  if (prefix_size > vocab_size || address % 16 != reinterpret_cast<uintptr_t>(output) % 16) {
    prefix_size = vocab_size;
  }
  const int packet_count = (vocab_size - prefix_size) / VectorPacket::kSize,
            body_size = packet_count * VectorPacket::kSize;
  const auto get_column = [&](int packet) {
    return prefix_size + (kReverse ? packet_count - 1 - packet : packet) * VectorPacket::kSize;
  };
  for (int start = threadIdx.x; start < packet_count; start += kLoadsInFlight * blockDim.x) {
    VectorPacket loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0, packet = start; i < kLoadsInFlight; ++i, packet += blockDim.x) {
      if (packet < packet_count) loaded[i] = VectorPacket::Load(row + get_column(packet));
    }
#pragma unroll
    for (int i = 0, packet = start; i < kLoadsInFlight; ++i, packet += blockDim.x) {
      if (packet < packet_count) VisitPacket(loaded[i], bias, get_column(packet), visit);
    }
  }
  for (int i = threadIdx.x; i < vocab_size - body_size; i += blockDim.x) {
    const int column = i < prefix_size ? i : i + body_size;
    VisitPacket(Packet<T, 1>::Load(row + column), bias, column, visit);
  }
}

// Writes map(logit) for each logit, minus `label_shift` at `label_column`. Each thread writes only
// the columns that it read, so `output` may alias `row`.
template <typename T, typename Map>
__device__ void MapRow(const T* row, const T* bias, int vocab_size, T* output, Map map,
                       int label_column = -1, float label_shift = 0) {
  ForEachPacket<true>(row, bias, output, vocab_size, [&](int column, auto& values) {
    constexpr unsigned kCount = sizeof(values) / sizeof(float);
#pragma unroll
    for (float& value : values) value = map(value);
    // Unsigned, so that one comparison checks both bounds.
    const unsigned label_index = label_column - column;
    if (__builtin_expect(label_index < kCount, 0)) {
#pragma unroll
      for (unsigned i = 0; i < kCount; ++i) values[i] -= i == label_index ? label_shift : 0;
    }
    Packet<T, kCount>::Store(values, output + column);
  });
}

// Online softmax state: partial results merge without a separate pass for the maximum.
struct SoftmaxState {
  float max = -FLT_MAX;  // Not -inf, so that masked classes give no NaN.
  float exp_sum = 0;
  float logit_sum = 0;

  __device__ void UpdateMax(float candidate) {
    const float new_max = fmaxf(max, candidate);
    exp_sum *= Exp(max - new_max);
    max = new_max;
  }
};

__device__ inline SoftmaxState WarpReduce(SoftmaxState state) {
  float max = state.max;
  for (int offset = kWarpSize / 2; offset > 0; offset /= 2) {
    max = fmaxf(max, __shfl_xor_sync(~0u, max, offset));
  }
  state.UpdateMax(max);
  for (int offset = kWarpSize / 2; offset > 0; offset /= 2) {
    state.exp_sum += __shfl_xor_sync(~0u, state.exp_sum, offset);
    state.logit_sum += __shfl_xor_sync(~0u, state.logit_sum, offset);
  }
  return state;
}

// Deterministic all-reduce over the block. Call it once per kernel: its shared memory is not reset.
__device__ inline SoftmaxState BlockReduce(SoftmaxState state) {
  __shared__ float3 warp_states[kMaxBlockSize / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  state = WarpReduce(state);
  if (lane == 0) warp_states[threadIdx.x / kWarpSize] = {state.max, state.exp_sum, state.logit_sum};
  __syncthreads();
  const bool has_warp = lane < blockDim.x / kWarpSize;
  return WarpReduce(
      has_warp ? SoftmaxState{warp_states[lane].x, warp_states[lane].y, warp_states[lane].z}
               : SoftmaxState{});
}

// Writes the row's loss and, unless `grad_logits` is null, the gradient of `weight` * loss.
template <typename T>
__device__ void ComputeRowCrossEntropy(const T* row, const T* bias, int vocab_size, int64_t label,
                                       CrossEntropyOptions options, float weight, float* loss,
                                       T* grad_logits) {
  const int label_column = 0 <= label && label < vocab_size ? label : -1;
  float label_logit = NAN;
  if (threadIdx.x == 0 && label_column >= 0) {
    label_logit =
        static_cast<float>(row[label_column]) + (bias ? static_cast<float>(bias[label_column]) : 0);
  }
  SoftmaxState state;
  ForEachPacket<false>(row, bias, row, vocab_size, [&](int, const auto& logits) {
    float max = -FLT_MAX;
    for (const float logit : logits) max = fmaxf(max, logit);
    state.UpdateMax(max);
    for (const float logit : logits) {
      state.exp_sum += Exp(logit - state.max);
      state.logit_sum += logit;
    }
  });
  state = BlockReduce(state);  // Its barrier also orders all reads before the first write.
  const LogSumExp lse = {state.max, logf(state.exp_sum)};
  if (threadIdx.x == 0) *loss = options.ComputeLoss(lse, label_logit, state.logit_sum / vocab_size);
  if (!grad_logits) return;
  const float scale = weight * options.GetSoftmaxCoefficient(lse) / state.exp_sum;
  const float shift = weight * options.GetUniformCoefficient(vocab_size);
  const auto map = [&](float logit) { return scale * Exp(logit - state.max) - shift; };
  MapRow(row, bias, vocab_size, grad_logits, map, label_column,
         weight * options.GetLabelCoefficient());
}

template <typename T>
__device__ void ZeroRow(T* row, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) row[i] = static_cast<T>(0.0f);
}

}  // namespace tf_nlm::cuda

#endif  // TF_NLM_CUDA_ROW_SOFTMAX_CUH_
