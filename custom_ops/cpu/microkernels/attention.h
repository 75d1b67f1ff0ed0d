// Micro-kernels of attention dropout and the softmax backward pass.
#ifndef TF_NLM_CPU_MICROKERNELS_ATTENTION_H_
#define TF_NLM_CPU_MICROKERNELS_ATTENTION_H_

#include "custom_ops/cpu/microkernels/gemm_tile.h"

namespace tf_nlm::cpu {
namespace {

// The MurmurHash3 finalizer: each input bit flips about half of the output bits.
template <typename Unsigned>
TF_NLM_INLINE Unsigned MixHash(Unsigned x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

void DropoutPanel(const DropoutParams& dropout, int row_count, float* values) {
  const uint32_t key = MixHash(dropout.seed + MixHash(dropout.stream));
  const uint32_t drop_threshold = dropout.rate * 0x1p32;
  const float scale = 1 / (1 - dropout.rate);
  VecU32 counters;
  for (int lane = 0; lane < kLanes; ++lane) counters[lane] = key + lane;
  for (int offset = 0; offset < row_count * kPanelWidth; offset += kLanes, counters += kLanes) {
    Store(values + offset,
          MixHash(counters) < drop_threshold ? VecF32{} : Load(values + offset) * scale);
  }
}

void SoftmaxBackwardPanel(const float* softmax, int row_count, float* gradient) {
  for (int start = 0; start < kPanelWidth; start += kLanes) {
    VecF32 weighted_mean{};
    for (int offset = start; offset < row_count * kPanelWidth; offset += kPanelWidth) {
      weighted_mean += Load(softmax + offset) * Load(gradient + offset);
    }
    for (int offset = start; offset < row_count * kPanelWidth; offset += kPanelWidth) {
      Store(gradient + offset, Load(softmax + offset) * (Load(gradient + offset) - weighted_mean));
    }
  }
}

}  // namespace
}  // namespace tf_nlm::cpu

#endif  // TF_NLM_CPU_MICROKERNELS_ATTENTION_H_
