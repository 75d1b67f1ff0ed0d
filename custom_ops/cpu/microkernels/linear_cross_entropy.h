// Micro-kernels of the fused linear cross-entropy, operating on panels of tokens.
#ifndef TF_NLM_CPU_MICROKERNELS_LINEAR_CROSS_ENTROPY_H_
#define TF_NLM_CPU_MICROKERNELS_LINEAR_CROSS_ENTROPY_H_

#include "custom_ops/cpu/microkernels/gemm_tile.h"

namespace tf_nlm::cpu {
namespace {

template <int kRows>
TF_NLM_INLINE void ComputeLogitsTile(const EmbeddingBlock& block, int row, const float* hidden,
                                     float* logits) {
  GemmTile<kRows> tile;
  tile.Accumulate(block.embeddings + row * block.hidden_size, block.hidden_size, 1, hidden,
                  block.hidden_size);
  tile.StoreWithBias(block.bias + row, logits + row * kPanelWidth);
}

void ComputeLogits(const EmbeddingBlock& block, const float* hidden, float* logits) {
  int row = 0;
  for (; row + kTileRows <= block.row_count; row += kTileRows) {
    ComputeLogitsTile<kTileRows>(block, row, hidden, logits);
  }
  for (; row < block.row_count; ++row) ComputeLogitsTile<1>(block, row, hidden, logits);
}

void AccumulateGradHidden(const EmbeddingBlock& block, const float* grad_logits, int panel_count,
                          float* out) {
  const int64_t token_count = int64_t{panel_count} * kPanelWidth;
  constexpr int kStripWidth = 8 * kTileRows;  // A multiple of the cache line.
  for (int64_t start = 0; start < block.hidden_size; start += kStripWidth) {
    // Packed once for all panels; reading the strided columns in place causes cache conflicts.
    alignas(64) float strip[kMaxBlockRows][kStripWidth];
    const int64_t count = Min(kStripWidth, block.hidden_size - start);
    for (int row = 0; row < block.row_count; ++row) {
      const float* src = block.embeddings + row * block.hidden_size + start;
      if (count == kStripWidth) {
        std::memcpy(strip[row], src, sizeof strip[row]);
      } else {
        std::memset(strip[row], 0, sizeof strip[row]);
        std::memcpy(strip[row], src, count * sizeof(float));
      }
    }
    int prefetch_row = 0;
    const int prefetch_rows_per_tile =
        block.row_count / (panel_count * kStripWidth / kTileRows) + 1;
    for (int panel = 0; panel < panel_count; ++panel) {
      for (int64_t column = 0; column < count; column += kTileRows) {
        // Prefetches a few rows of the next strip per tile, so that packing it does not stall.
        const int prefetch_end = Min(block.row_count, prefetch_row + prefetch_rows_per_tile);
        for (; prefetch_row < prefetch_end; ++prefetch_row) {
          const float* next_strip =
              block.embeddings + prefetch_row * block.hidden_size + start + kStripWidth;
          for (int i = 0; i < kStripWidth; i += kFloatsPerCacheLine) {
            __builtin_prefetch(next_strip + i, 0, 2);
          }
        }
        float* dst = out + (start + column) * token_count + panel * kPanelWidth;
        TF_NLM_UNROLL
        for (int i = 0; i < kTileRows; ++i) __builtin_prefetch(dst + i * token_count, 1);
        GemmTile<kTileRows> tile;
        tile.Accumulate(&strip[0][column], 1, kStripWidth,
                        grad_logits + panel * block.row_count * kPanelWidth, block.row_count);
        tile.AddTo(dst, token_count);
      }
    }
  }
}

template <int kRows>
TF_NLM_INLINE void AccumulateGradEmbeddingsTile(const EmbeddingBlock& block,
                                                const float* grad_logits, int token_count,
                                                const float* hidden, int64_t column_count,
                                                float* out) {
  TF_NLM_UNROLL
  for (int row = 0; row < kRows; ++row) {
    __builtin_prefetch(out + row * block.hidden_size + column_count - 1, 1);
    __builtin_prefetch(out + row * block.hidden_size, 1);
  }
  GemmTile<kRows> tile;
  int token = 0;
  for (; token + kPanelWidth <= token_count; token += kPanelWidth) {
    tile.Accumulate(grad_logits + token * block.row_count, kPanelWidth, 1,
                    hidden + token * kPanelWidth, kPanelWidth);
  }
  if (token < token_count) {
    tile.Accumulate(grad_logits + token * block.row_count, kPanelWidth, 1,
                    hidden + token * kPanelWidth, token_count - token);
  }
  if (column_count == kPanelWidth) return tile.AddTo(out, block.hidden_size);
  float full_tile[kRows][kPanelWidth] = {};
  tile.AddTo(&full_tile[0][0], kPanelWidth);
  for (int row = 0; row < kRows; ++row) {
    Axpy(full_tile[row], column_count, 1, out + row * block.hidden_size);
  }
}

void AccumulateGradEmbeddings(const EmbeddingBlock& block, const float* grad_logits,
                              int token_count, const float* hidden, float* out) {
  for (int64_t column = 0; column < block.hidden_size; column += kPanelWidth) {
    const float* strip =
        hidden + column * ((token_count + kPanelWidth - 1) / kPanelWidth * kPanelWidth);
    const int64_t column_count = Min(kPanelWidth, block.hidden_size - column);
    int row = 0;
    for (; row + kTileRows <= block.row_count; row += kTileRows) {
      AccumulateGradEmbeddingsTile<kTileRows>(block, grad_logits + row * kPanelWidth, token_count,
                                              strip, column_count,
                                              out + row * block.hidden_size + column);
    }
    for (; row < block.row_count; ++row) {
      AccumulateGradEmbeddingsTile<1>(block, grad_logits + row * kPanelWidth, token_count, strip,
                                      column_count, out + row * block.hidden_size + column);
    }
  }
}

void AccumulateGradBias(int row_count, const float* grad_logits, int panel_count, float* out) {
  for (int row = 0; row < row_count; ++row) {
    VecF32 sum{};
    for (int panel = 0; panel < panel_count; ++panel) {
      const float* src = grad_logits + (panel * row_count + row) * kPanelWidth;
      sum += Load(src) + Load(src + kLanes);
    }
    out[row] += HorizontalSum(sum);
  }
}

template <int kRows>
TF_NLM_INLINE void ExponentiateRows(const float* logits, const VecF32 (&maxima)[kVectorsPerPanel],
                                    float* out, VecF32 (&sums)[kVectorsPerPanel]) {
  VecF32 exponentials[kRows * kVectorsPerPanel];
  TF_NLM_UNROLL
  for (int i = 0; i < kRows * kVectorsPerPanel; ++i) {
    exponentials[i] = Load(logits + i * kLanes) - maxima[i % kVectorsPerPanel];
  }
  ExpInPlace(exponentials);
  TF_NLM_UNROLL
  for (int i = 0; i < kRows * kVectorsPerPanel; ++i) {
    Store(out + i * kLanes, exponentials[i]);
    sums[i % kVectorsPerPanel] += exponentials[i];
  }
}

void ExponentiatePanel(const float* logits, int row_count, float* out, float* max, float* sum) {
  VecF32 maxima[kVectorsPerPanel] = {Broadcast(kLowest), Broadcast(kLowest)},
         sums[kVectorsPerPanel] = {};
  for (int offset = 0; offset < row_count * kPanelWidth; offset += kPanelWidth) {
    TF_NLM_UNROLL
    for (int j = 0; j < kVectorsPerPanel; ++j) {
      maxima[j] = Max(Load(logits + offset + j * kLanes), maxima[j]);
    }
  }
  // Blocked summation, so that small terms are not absorbed by the largest, which is 1.
  constexpr int kSumBlockRows = 16;
  for (int start = 0; start < row_count; start += kSumBlockRows) {
    VecF32 partial_sums[kVectorsPerPanel] = {};
    int offset = start * kPanelWidth;
    const int end = Min(start + kSumBlockRows, row_count) * kPanelWidth;
    for (; offset + kPanelWidth < end; offset += 2 * kPanelWidth) {
      ExponentiateRows<2>(logits + offset, maxima, out + offset, partial_sums);
    }
    if (offset < end) ExponentiateRows<1>(logits + offset, maxima, out + offset, partial_sums);
    TF_NLM_UNROLL
    for (int j = 0; j < kVectorsPerPanel; ++j) sums[j] += partial_sums[j];
  }
  Store(max, maxima[0]);
  Store(max + kLanes, maxima[1]);
  Store(sum, sums[0]);
  Store(sum + kLanes, sums[1]);
}

void ScalePanel(const float* in, int row_count, const float* scales, float* out) {
  const VecF32 low_scales = Load(scales), high_scales = Load(scales + kLanes);
  for (int offset = 0; offset < row_count * kPanelWidth; offset += kPanelWidth) {
    __builtin_prefetch(in + offset + 512);
    Store(out + offset, Load(in + offset) * low_scales);
    Store(out + offset + kLanes, Load(in + offset + kLanes) * high_scales);
  }
}

int SamplePanel(const float* in, int row_count, const float* scales, const float* offsets,
                SoftmaxSample* samples) {
  constexpr float kThreshold = kSamplingThreshold;
  int count = 0;
  const VecF32 scale[kVectorsPerPanel] = {Load(scales), Load(scales + kLanes)};
  VecF32 cumulative[kVectorsPerPanel] = {Load(offsets), Load(offsets + kLanes)};
  for (int row = 0; row < row_count; ++row) {
    __builtin_prefetch(in + row * kPanelWidth + 512);
    TF_NLM_UNROLL
    for (int j = 0; j < kVectorsPerPanel; ++j) {
      const VecF32 probability = Load(in + row * kPanelWidth + j * kLanes) * scale[j];
      cumulative[j] += probability;
      uint32_t crossed = GreaterEqualMask(cumulative[j], kThreshold);
      if (__builtin_expect(crossed == 0, 1)) continue;
      for (; crossed; crossed &= crossed - 1) {
        const int lane = __builtin_ctz(crossed);
        const float p = probability[lane];
        samples[count++] = {row, j * kLanes + lane, p > kThreshold ? p : kThreshold};
      }
      cumulative[j] -= Truncate(cumulative[j] / kThreshold) * kThreshold;
    }
  }
  return count;
}

}  // namespace
}  // namespace tf_nlm::cpu

#endif  // TF_NLM_CPU_MICROKERNELS_LINEAR_CROSS_ENTROPY_H_
