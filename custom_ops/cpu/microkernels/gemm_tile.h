// The register-blocked GEMM tile, and helpers shared by the micro-kernels.
#ifndef TF_NLM_CPU_MICROKERNELS_GEMM_TILE_H_
#define TF_NLM_CPU_MICROKERNELS_GEMM_TILE_H_

#include "custom_ops/cpu/microkernel_table.h"
#include "custom_ops/cpu/microkernels/simd.h"

namespace tf_nlm::cpu {
namespace {

// 6 x 2 accumulators and 3 operands fit in the 16 registers of AVX2.
constexpr int kVectorsPerPanel = 2;
constexpr int kPanelWidth = kVectorsPerPanel * kLanes;
constexpr int kFloatsPerCacheLine = 16;

TF_NLM_INLINE int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }

TF_NLM_INLINE float ReduceSum(const float* x, int64_t count) {
  VecF32 sum{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sum += Load(x + i);
  return HorizontalSum(sum + LoadPartial(x + i, count - i, 0));
}

void Axpy(const float* src, int64_t count, float scale, float* dst) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) Store(dst + i, Load(dst + i) + Load(src + i) * scale);
  for (; i < count; ++i) dst[i] += src[i] * scale;
}

// Loads and stores one vector at `start`, or a partial one if `count` < kLanes elements remain.
struct LaneRange {
  int start, count;

  TF_NLM_INLINE VecF32 Load(const float* src) const {
    return count >= kLanes ? cpu::Load(src + start) : LoadPartial(src + start, count, 0);
  }
  TF_NLM_INLINE void Store(float* dst, VecF32 x) const {
    if (count >= kLanes) return cpu::Store(dst + start, x);
    std::memcpy(dst + start, &x, count * sizeof(float));
  }
};

// -0 is the exact additive identity, so the compiler removes the addition.
constexpr float kZeroBias[kTileRows] = {-0.0f, -0.0f, -0.0f, -0.0f, -0.0f, -0.0f};

// A kRows x kPanelWidth block of the GEMM output, held in registers.
template <int kRows>
struct GemmTile {
  static constexpr int kRowCount = kRows;
  VecF32 accumulators[kRows][kVectorsPerPanel] = {};

  // accumulators[row] += a[row * m_stride + p * k_stride] * b[p], for each p < k.
  TF_NLM_INLINE void Accumulate(const float* a, int64_t m_stride, int64_t k_stride, const float* b,
                                int64_t k) {
#pragma GCC unroll 4
    for (int64_t p = 0; p < k; ++p) Rank1Update(a + p * k_stride, m_stride, b + p * kPanelWidth);
  }

  TF_NLM_INLINE void Rank1Update(const float* a, int64_t m_stride, const float* b) {
    VecF32 b_vectors[kVectorsPerPanel];
    TF_NLM_UNROLL
    for (int j = 0; j < kVectorsPerPanel; ++j) b_vectors[j] = Load(b + j * kLanes);
    TF_NLM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const VecF32 a_value = Broadcast(a[row * m_stride]);
      TF_NLM_UNROLL
      for (int j = 0; j < kVectorsPerPanel; ++j) accumulators[row][j] += a_value * b_vectors[j];
    }
  }

  TF_NLM_INLINE void LoadFrom(const float* src) {
    TF_NLM_UNROLL
    for (int i = 0; i < kRows * kVectorsPerPanel; ++i) {
      accumulators[i / kVectorsPerPanel][i % kVectorsPerPanel] = Load(src + i * kLanes);
    }
  }

  TF_NLM_INLINE void StoreWithBias(const float* row_bias, float* out) const {
    TF_NLM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      TF_NLM_UNROLL
      for (int j = 0; j < kVectorsPerPanel; ++j) {
        Store(out + row * kPanelWidth + j * kLanes, accumulators[row][j] + row_bias[row]);
      }
    }
  }

  TF_NLM_INLINE void AddTo(float* out, int64_t m_stride) const {
    TF_NLM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      TF_NLM_UNROLL
      for (int j = 0; j < kVectorsPerPanel; ++j) {
        float* dst = out + row * m_stride + j * kLanes;
        Store(dst, Load(dst) + accumulators[row][j]);
      }
    }
  }
};

// Converts the run-time `row_count` to a template argument, and calls visit(tile, start).
template <int kRows, typename Visitor>
TF_NLM_INLINE void DispatchTileRows(int row_count, int start, Visitor visit) {
  if constexpr (kRows > 1) {
    if (row_count < kRows) return DispatchTileRows<kRows - 1>(row_count, start, visit);
  }
  visit(GemmTile<kRows>(), start);
}

// Splits m rows into tiles of nearly equal height. A short tile is bound by FMA latency and takes
// almost as long as a full one.
template <int kMaxRows = kTileRows>
struct RowTiling {
  int tile_count, min_rows, remainder;

  explicit RowTiling(int m)
      : tile_count((m + kMaxRows - 1) / kMaxRows),
        min_rows(m / tile_count),
        remainder(m % tile_count) {}

  // Calls visit(tile, start_row) with a zeroed GemmTile for each tile.
  template <typename Visitor>
  TF_NLM_INLINE void ForEachTile(Visitor visit) const {
    int start = 0;
    for (int tile = 0; tile < tile_count; ++tile) {
      const int row_count = min_rows + (tile < remainder);
      DispatchTileRows<kMaxRows>(row_count, start, visit);
      start += row_count;
    }
  }
};

void GemmPanel(const float* a, int64_t m_stride, int64_t k_stride, int m, int64_t k, const float* b,
               float* out) {
  RowTiling(m).ForEachTile([&](auto tile, int start) TF_NLM_INLINE_LAMBDA {
    tile.Accumulate(a + start * m_stride, m_stride, k_stride, b, k);
    tile.StoreWithBias(kZeroBias, out + start * kPanelWidth);
  });
}

}  // namespace
}  // namespace tf_nlm::cpu

#endif  // TF_NLM_CPU_MICROKERNELS_GEMM_TILE_H_
