// Row-wise micro-kernels of the softmax cross-entropy.
#ifndef TF_NLM_CPU_MICROKERNELS_SOFTMAX_CROSS_ENTROPY_H_
#define TF_NLM_CPU_MICROKERNELS_SOFTMAX_CROSS_ENTROPY_H_

#include "custom_ops/cpu/microkernels/gemm_tile.h"

namespace tf_nlm::cpu {
namespace {

// Blocks of this size are summed in float32, and the block sums in float64.
constexpr int64_t kSumBlockSize = 2048;

TF_NLM_INLINE float ReduceMax(const float* x, int64_t count) {
  VecF32 max[4] = {Broadcast(kLowest), Broadcast(kLowest), Broadcast(kLowest), Broadcast(kLowest)};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    TF_NLM_UNROLL
    for (int j = 0; j < 4; ++j) max[j] = Max(Load(x + i + j * kLanes), max[j]);
  }
  for (; i < count; i += kLanes) {
    max[0] = Max(LoadPartial(x + i, Min(kLanes, count - i), kLowest), max[0]);
  }
  return HorizontalMax(Max(Max(max[0], max[1]), Max(max[2], max[3])));
}

// exp is compute-bound, so the next row, `prefetch_distance` floats ahead, is prefetched meanwhile.
template <bool kStoreExp>
TF_NLM_INLINE float ReduceSumExp(const float* x, int64_t count, float max,
                                 int64_t prefetch_distance, float* out) {
  VecF32 sum{};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    VecF32 exponentials[4];
    TF_NLM_UNROLL
    for (int j = 0; j < 4; ++j) exponentials[j] = Load(x + i + j * kLanes) - max;
    ExpInPlace(exponentials);
    sum += (exponentials[0] + exponentials[1]) + (exponentials[2] + exponentials[3]);
    TF_NLM_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int64_t offset = i + j * kLanes;
      if (j * kLanes % kFloatsPerCacheLine == 0) {
        __builtin_prefetch(x + offset + prefetch_distance, 0, 2);
      }
      if (kStoreExp && j * kLanes % kFloatsPerCacheLine == 0) {
        __builtin_prefetch(out + offset + 512, 1);
      }
      if (kStoreExp) Store(out + offset, exponentials[j]);
    }
  }
  for (; i < count; i += kLanes) {
    const int64_t lane_count = Min(kLanes, count - i);
    const VecF32 tail = Exp(LoadPartial(x + i, lane_count, -kInfinity) - max);
    sum += tail;
    if (kStoreExp) std::memcpy(out + i, &tail, lane_count * sizeof(float));
  }
  return HorizontalSum(sum);
}

LogSumExp LogSumExpRow(const float* logits, int64_t count, float* exponentials, float* sum) {
  const float max = ReduceMax(logits, count);
  double exp_sum = 0, logit_sum = 0;
  for (int64_t start = 0; start < count; start += kSumBlockSize) {
    const float* block = logits + start;
    const int64_t length = Min(kSumBlockSize, count - start);
    if (sum) logit_sum += ReduceSum(block, length);
    exp_sum += exponentials ? ReduceSumExp<true>(block, length, max, count, exponentials + start)
                            : ReduceSumExp<false>(block, length, max, count, nullptr);
  }
  if (sum) *sum = logit_sum;
  return {max, static_cast<float>(__builtin_log(exp_sum))};
}

void ScaleRow(const float* in, int64_t count, float scale, float shift, float* out) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) Store(out + i, Load(in + i) * scale - shift);
  for (; i < count; ++i) out[i] = in[i] * scale - shift;
}

template <typename Src, typename Dst>
TF_NLM_INLINE void Convert(const void* src, int64_t count, void* dst, Dst (*convert)(Src)) {
  constexpr int kSrcBytes = sizeof(Src) / kLanes, kDstBytes = sizeof(Dst) / kLanes;
  const char* in = static_cast<const char*>(src);
  char* out = static_cast<char*>(dst);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Store(out + i * kDstBytes, convert(Load<Src>(in + i * kSrcBytes)));
  }
  Src tail{};
  std::memcpy(&tail, in + i * kSrcBytes, (count - i) * kSrcBytes);
  const Dst converted = convert(tail);
  std::memcpy(out + i * kDstBytes, &converted, (count - i) * kDstBytes);
}

void ConvertToFloat32(DataType dtype, const void* src, int64_t count, float* dst) {
  if (dtype == DataType::kBfloat16) return Convert(src, count, dst, FromBfloat16);
  Convert(src, count, dst, FromFloat16);
}

void ConvertFromFloat32(DataType dtype, const float* src, int64_t count, void* dst) {
  if (dtype == DataType::kBfloat16) return Convert(src, count, dst, ToBfloat16);
  Convert(src, count, dst, ToFloat16);
}

}  // namespace
}  // namespace tf_nlm::cpu

#endif  // TF_NLM_CPU_MICROKERNELS_SOFTMAX_CROSS_ENTROPY_H_
