// Micro-kernels of the dense layer and layer normalization.
#ifndef TF_NLM_CPU_MICROKERNELS_DENSE_H_
#define TF_NLM_CPU_MICROKERNELS_DENSE_H_

#include "custom_ops/cpu/microkernels/gemm_tile.h"

namespace tf_nlm::cpu {
namespace {

// Prefetches a submatrix in row-major order, a few cache lines per call.
struct Prefetcher {
  const float* row;
  int64_t stride, row_count, column_count, column = 0;

  TF_NLM_INLINE void Prefetch(int line_count) {
    for (; line_count > 0 && row_count > 0; --line_count) {
      __builtin_prefetch(row + column, 0, 2);
      column += kFloatsPerCacheLine;
      if (column >= column_count) {
        column = 0;
        row += stride;
        --row_count;
      }
    }
  }
};

// Packs the weights at `src` into packed[k_count, kPanelWidth], padded with zeros.
TF_NLM_INLINE void PackPanel(const DenseParams& params, const float* src, int k_count, int n_count,
                             float* packed) {
  if (n_count < kPanelWidth) std::memset(packed, 0, k_count * kPanelWidth * sizeof(float));
  if (params.is_transposed) {
    for (int lane = 0; lane < n_count; ++lane) {
      for (int p = 0; p < k_count; ++p) packed[p * kPanelWidth + lane] = src[lane * params.k + p];
    }
    return;
  }
  for (int p = 0; p < k_count; ++p, src += params.n, packed += kPanelWidth) {
    if (n_count < kPanelWidth) {
      std::memcpy(packed, src, n_count * sizeof(float));
    } else {
      Store(packed, Load(src));
      Store(packed + kLanes, Load(src + kLanes));
    }
  }
}

void GemmBlock(const DenseParams& params, Range m_range, Range n_range, float* accumulators) {
  constexpr int kBlockK = 256;
  alignas(64) float packed[kBlockK * kPanelWidth];
  std::memset(accumulators, 0, m_range.count * kBlockColumns * sizeof(float));
  const bool is_transposed = params.is_transposed;
  const int64_t k_stride = is_transposed ? 1 : params.n;
  const int64_t n_stride = is_transposed ? params.k : 1;
  const float* kernel = params.kernel + n_range.start * n_stride;
  const RowTiling tiling(m_range.count);
  const int lines_per_tile = kBlockK * kPanelWidth / kFloatsPerCacheLine / tiling.tile_count + 1;
  for (int64_t p = 0; p < params.k; p += kBlockK) {
    const int k_count = Min(kBlockK, params.k - p);
    const int64_t next_k_count = Min(kBlockK, params.k - p - k_count);
    const float* next_block = kernel + (next_k_count ? p + k_count : 0) * k_stride;
    Prefetcher prefetcher =
        is_transposed
            ? Prefetcher{next_block, n_stride, next_k_count ? n_range.count : 0, next_k_count}
            : Prefetcher{next_block, k_stride, next_k_count, n_range.count};
    const float* x = params.x + m_range.start * params.k + p;
    for (int column = 0; column < n_range.count; column += kPanelWidth) {
      PackPanel(params, kernel + p * k_stride + column * n_stride, k_count,
                Min(kPanelWidth, n_range.count - column), packed);
      tiling.ForEachTile([&](auto tile, int start) TF_NLM_INLINE_LAMBDA {
        prefetcher.Prefetch(lines_per_tile);
        tile.Accumulate(x + start * params.k, params.k, 1, packed, k_count);
        tile.AddTo(accumulators + column * m_range.count + start * kPanelWidth, kPanelWidth);
      });
    }
  }
}

// Accumulates kStreams rows of the weight matrix, starting at row `p`, `stream_stride` rows apart.
template <int kStreams>
TF_NLM_INLINE void AccumulateKStreams(const DenseParams& params, int64_t p, int64_t stream_stride,
                                      float* accumulators) {
  const int64_t m = params.m, n = params.n, n_aligned = n / kPanelWidth * kPanelWidth;
  float x[kMaxSmallM * kStreams];
  for (int i = 0; i < m * kStreams; ++i) {
    x[i] = params.x[i / kStreams * params.k + p + i % kStreams * stream_stride];
  }
  const float* kernel = params.kernel + p * n;
  const auto accumulate = [&](auto tile, int start, int64_t column) TF_NLM_INLINE_LAMBDA {
    float* out = accumulators + column * m + start * kPanelWidth;
    tile.LoadFrom(out);
    TF_NLM_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      tile.Rank1Update(x + start * kStreams + stream, kStreams,
                       kernel + stream * stream_stride * n + column);
    }
    tile.StoreWithBias(kZeroBias, out);
  };
  // Dispatches on the last tile's height once, because a single tile is too little work for it.
  const int last_tile_start = (m - 1) / 4 * 4;
  DispatchTileRows<4>(m - last_tile_start, last_tile_start,
                      [&](auto last_tile, int) TF_NLM_INLINE_LAMBDA {
                        for (int64_t column = 0; column < n_aligned; column += kPanelWidth) {
                          for (int start = 0; start < last_tile_start; start += 4) {
                            accumulate(GemmTile<4>(), start, column);
                          }
                          accumulate(last_tile, last_tile_start, column);
                        }
                      });
  for (int stream = 0; stream < kStreams && n_aligned < n; ++stream) {
    for (int row = 0; row < m; ++row) {
      Axpy(kernel + stream * stream_stride * n + n_aligned, n - n_aligned,
           x[row * kStreams + stream], accumulators + n_aligned * m + row * kPanelWidth);
    }
  }
}

void GemmSplitK(const DenseParams& params, Range k_range, float* accumulators) {
  constexpr int kStreams = 6;
  const int64_t stream_stride = k_range.count / kStreams;
  for (int64_t p = 0; p < stream_stride; ++p) {
    AccumulateKStreams<kStreams>(params, k_range.start + p, stream_stride, accumulators);
  }
  for (int64_t p = stream_stride * kStreams; p < k_range.count; ++p) {
    AccumulateKStreams<1>(params, k_range.start + p, 0, accumulators);
  }
}

// Computes kStreams output columns, `stream_stride` columns apart, as dot products.
template <int kStreams>
TF_NLM_INLINE void ComputeColumnDots(const DenseParams& params, int64_t n_start, int64_t column,
                                     int64_t stream_stride, float* accumulators) {
  const int64_t k = params.k;
  const float* kernel = params.kernel + (n_start + column) * k;
  RowTiling<3>(params.m).ForEachTile([&](auto tile, int start) TF_NLM_INLINE_LAMBDA {
    constexpr int kRows = decltype(tile)::kRowCount;
    VecF32 dots[kStreams][kRows] = {};
    const auto accumulate = [&](int64_t p, auto load) TF_NLM_INLINE_LAMBDA {
      VecF32 x[kRows];
      TF_NLM_UNROLL
      for (int row = 0; row < kRows; ++row) x[row] = load(params.x + (start + row) * k + p);
      TF_NLM_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        const VecF32 weights = load(kernel + stream * stream_stride * k + p);
        TF_NLM_UNROLL
        for (int row = 0; row < kRows; ++row) dots[stream][row] += weights * x[row];
      }
    };
    int64_t p = 0;
    for (; p + kLanes <= k; p += kLanes) {
      accumulate(p, [](const float* src) TF_NLM_INLINE_LAMBDA { return Load(src); });
    }
    if (p < k) {
      accumulate(p,
                 [&](const float* src) TF_NLM_INLINE_LAMBDA { return LoadPartial(src, k - p, 0); });
    }
    TF_NLM_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const int64_t output_column = column + stream * stream_stride;
      TF_NLM_UNROLL
      for (int row = 0; row < kRows; ++row) {
        accumulators[(output_column / kPanelWidth * params.m + start + row) * kPanelWidth +
                     output_column % kPanelWidth] = HorizontalSum(dots[stream][row]);
      }
    }
  });
}

void GemmSmallMTransposed(const DenseParams& params, Range n_range, float* accumulators) {
  constexpr int kStreams = 4;
  const int64_t stream_stride = n_range.count / kStreams;
  for (int64_t column = 0; column < stream_stride; ++column) {
    ComputeColumnDots<kStreams>(params, n_range.start, column, stream_stride, accumulators);
  }
  for (int64_t column = stream_stride * kStreams; column < n_range.count; ++column) {
    ComputeColumnDots<1>(params, n_range.start, column, 0, accumulators);
  }
}

void ApplyBiasActivation(const DenseParams& params, Range m_range, Range n_range,
                         const float* accumulators) {
  const auto apply = [&](auto activation) {
    for (int row = 0; row < m_range.count; ++row) {
      const int64_t offset = (m_range.start + row) * params.n + n_range.start;
      for (int column = 0; column < n_range.count; column += kLanes) {
        const LaneRange lanes = {column, static_cast<int>(n_range.count - column)};
        VecF32 sum =
            Load(accumulators + (column / kPanelWidth * m_range.count + row) * kPanelWidth +
                 column % kPanelWidth);
        if (params.bias) sum += lanes.Load(params.bias + n_range.start);
        if (params.pre_activations) lanes.Store(params.pre_activations + offset, sum);
        lanes.Store(params.outputs + offset, activation(sum));
      }
    }
  };
  switch (params.activation) {
    case Activation::kLinear:
      return apply([](VecF32 x) { return x; });
    case Activation::kRelu:
      return apply([](VecF32 x) { return Max(VecF32{}, x); });
    case Activation::kTanh:
      return apply([](VecF32 x) { return Tanh(x); });
    case Activation::kGelu:
      return apply([](VecF32 x) { return Gelu(x); });
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 = sigmoid(2u)
      return apply([](VecF32 x) { return x * Sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); });
  }
}

void LayerNormRow(const LayerNormParams& params, int64_t row) {
  const int hidden_size = params.hidden_size;
  const float* x = params.x + row * hidden_size;
  const float mean = ReduceSum(x, hidden_size) / hidden_size;
  VecF32 squared_sum{};
  for (int i = 0; i < hidden_size; i += kLanes) {
    const VecF32 centered =
        (hidden_size - i < kLanes ? LoadPartial(x + i, hidden_size - i, mean) : Load(x + i)) - mean;
    squared_sum += centered * centered;
  }
  const float inverse_stddev =
      1 / __builtin_sqrtf(HorizontalSum(squared_sum) / hidden_size + params.epsilon);
  for (int i = 0; i < hidden_size; i += kLanes) {
    const LaneRange lanes = {i, hidden_size - i};
    lanes.Store(params.outputs + row * hidden_size,
                (lanes.Load(x) - mean) * inverse_stddev * lanes.Load(params.gamma) +
                    lanes.Load(params.beta));
  }
}

}  // namespace
}  // namespace tf_nlm::cpu

#endif  // TF_NLM_CPU_MICROKERNELS_DENSE_H_
