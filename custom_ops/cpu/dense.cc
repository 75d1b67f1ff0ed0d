// The dense layer and layer normalization. With large m, the GEMM is compute-bound. With small m,
// as in decoding, it is bound by reading the weights, which is fastest as a few sequential streams.
#include <algorithm>

#include "custom_ops/cpu/kernels.h"

namespace tf_nlm::cpu {
namespace {

double EstimateCost(const DenseParams& params) {
  return std::max<double>(params.m, 8) * params.k * params.n / 16;
}

void GemmBlocked(const CpuContext& context, const DenseParams& params) {
  const int64_t row_block_count = CeilDiv(params.m, kMaxBlockRows);
  const int64_t block_rows = RoundUp(CeilDiv(params.m, row_block_count), kTileRows);
  const int64_t column_block_count = CeilDiv(params.n, kBlockColumns);
  context.ParallelFor(
      row_block_count * column_block_count, EstimateCost(params), [&](int64_t index, int) {
        const Range m_range = Range::GetChunk(params.m, index / column_block_count, block_rows);
        const Range n_range = Range::GetChunk(params.n, index % column_block_count, kBlockColumns);
        alignas(64) float accumulators[kMaxBlockRows * kBlockColumns];
        context.microkernels.gemm_block(params, m_range, n_range, accumulators);
        context.microkernels.apply_bias_activation(params, m_range, n_range, accumulators);
      });
}

// Split-K: k is partitioned across threads, and the partial products are then reduced.
void GemmSmallM(const CpuContext& context, const DenseParams& params) {
  const int64_t split_size = CeilDiv(params.k, std::min(context.thread_count, 8));
  const int64_t split_count = CeilDiv(params.k, split_size);
  const int64_t accumulator_count = params.m * RoundUp(params.n, kMaxPanelWidth);
  float* accumulators = context.allocate(split_count * accumulator_count);
  context.ParallelFor(split_count, EstimateCost(params), [&](int64_t split, int) {
    std::fill_n(accumulators + split * accumulator_count, accumulator_count, 0.0f);
    context.microkernels.gemm_split_k(params, Range::GetChunk(params.k, split, split_size),
                                      accumulators + split * accumulator_count);
  });
  context.ParallelFor(
      CeilDiv(params.n, kBlockColumns), 4.0 * accumulator_count, [&](int64_t column_block, int) {
        const Range n_range = Range::GetChunk(params.n, column_block, kBlockColumns);
        float* total = accumulators + n_range.start * params.m;
        for (int64_t split = 1; split < split_count; ++split) {
          context.microkernels.axpy(total + split * accumulator_count,
                                    RoundUp(n_range.count, kMaxPanelWidth) * params.m, 1, total);
        }
        context.microkernels.apply_bias_activation(params, {0, params.m}, n_range, total);
      });
}

void ParallelGemmSmallMTransposed(const CpuContext& context, const DenseParams& params) {
  constexpr int64_t kColumnsPerTask = 512;
  context.ParallelFor(
      CeilDiv(params.n, kColumnsPerTask), EstimateCost(params), [&](int64_t index, int) {
        const Range n_range = Range::GetChunk(params.n, index, kColumnsPerTask);
        alignas(64) float accumulators[kMaxSmallM * kColumnsPerTask];
        std::fill_n(accumulators, params.m * kColumnsPerTask, 0.0f);
        context.microkernels.gemm_small_m_transposed(params, n_range, accumulators);
        context.microkernels.apply_bias_activation(params, {0, params.m}, n_range, accumulators);
      });
}

}  // namespace

void Dense(const CpuContext& context, const DenseParams& params) {
  if (params.m == 0 || params.n == 0) return;
  if (params.m > kMaxSmallM || params.k == 0) return GemmBlocked(context, params);
  if (params.is_transposed) return ParallelGemmSmallMTransposed(context, params);
  GemmSmallM(context, params);
}

void LayerNorm(const CpuContext& context, const LayerNormParams& params) {
  constexpr int64_t kRowBlockSize = 32;
  const auto task = [&](int64_t index, int) {
    const int64_t end = std::min(params.row_count, (index + 1) * kRowBlockSize);
    for (int64_t row = index * kRowBlockSize; row < end; ++row) {
      context.microkernels.layer_norm_row(params, row);
    }
  };
  context.ParallelFor(CeilDiv(params.row_count, kRowBlockSize),
                      1.0 * params.row_count * params.hidden_size, task);
}

}  // namespace tf_nlm::cpu
