// Micro-kernels of word2vec and GloVe. Embedding rows are accessed at random, so each loop
// prefetches the rows of a later example.
#ifndef TF_NLM_CPU_MICROKERNELS_WORD_VECTORS_H_
#define TF_NLM_CPU_MICROKERNELS_WORD_VECTORS_H_

#include "custom_ops/cpu/microkernels/gemm_tile.h"

namespace tf_nlm::cpu {
namespace {

constexpr int kVectorsPerCacheLine = kDimAlignment / kLanes;

TF_NLM_INLINE void PrefetchRow(const float* row, int64_t embedding_dim) {
  for (int64_t i = 0; i < embedding_dim; i += kFloatsPerCacheLine) __builtin_prefetch(row + i, 1);
}

// Pointers to rows of an embedding matrix or of the workspace.
struct RowList {
  int count = 0;
  float* rows[kMaxContextSize > kMaxTargetCount ? kMaxContextSize : kMaxTargetCount];
};

// dots[i * right.count + j] = left[i] . right[j]
TF_NLM_INLINE void ComputePairwiseDots(const RowList& left, const RowList& right,
                                       int64_t embedding_dim, float* dots) {
  RowTiling<3>(left.count).ForEachTile([&](auto left_tile, int left_start) TF_NLM_INLINE_LAMBDA {
    RowTiling<3>(right.count)
        .ForEachTile([&](auto right_tile, int right_start) TF_NLM_INLINE_LAMBDA {
          constexpr int kLeftRows = decltype(left_tile)::kRowCount;
          constexpr int kRightRows = decltype(right_tile)::kRowCount;
          VecF32 accumulators[kLeftRows * kRightRows] = {};
          for (int64_t k = 0; k < embedding_dim; k += kLanes) {
            TF_NLM_UNROLL
            for (int i = 0; i < kLeftRows * kRightRows; ++i) {
              accumulators[i] += Load(left.rows[left_start + i / kRightRows] + k) *
                                 Load(right.rows[right_start + i % kRightRows] + k);
            }
          }
          TF_NLM_UNROLL
          for (int i = 0; i < kLeftRows * kRightRows; ++i) {
            dots[(left_start + i / kRightRows) * right.count + right_start + i % kRightRows] =
                HorizontalSum(accumulators[i]);
          }
        });
  });
}

// dst[i] += sum over j of coefficients[i * dst_stride + j * src_stride] * src[j].
// `dst` may contain duplicate rows.
TF_NLM_INLINE void AccumulateWeightedRows(const RowList& src, const float* coefficients,
                                          int dst_stride, int src_stride, int64_t embedding_dim,
                                          const RowList& dst) {
  RowTiling(dst.count).ForEachTile([&](auto tile, int start) TF_NLM_INLINE_LAMBDA {
    constexpr int kCount = decltype(tile)::kRowCount * kVectorsPerCacheLine;
    for (int64_t k = 0; k < embedding_dim; k += kDimAlignment) {
      VecF32 accumulators[kCount] = {};
      for (int j = 0; j < src.count; ++j) {
        TF_NLM_UNROLL
        for (int i = 0; i < kCount; ++i) {
          accumulators[i] +=
              coefficients[(start + i / kVectorsPerCacheLine) * dst_stride + j * src_stride] *
              Load(src.rows[j] + k + i % kVectorsPerCacheLine * kLanes);
        }
      }
      TF_NLM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        float* address =
            dst.rows[start + i / kVectorsPerCacheLine] + k + i % kVectorsPerCacheLine * kLanes;
        Store(address, Load(address) + accumulators[i]);
      }
    }
  });
}

// Writes the mean of every `group_size` rows to `workspace`. Even single rows are copied, because
// both gradients need the values from before the update.
TF_NLM_INLINE void ComputeGroupMeans(const RowList& src, int group_size, int64_t embedding_dim,
                                     float* workspace, RowList& means) {
  const float inverse_group_size = 1.0f / group_size;
  for (int start = 0; start < src.count; start += group_size, workspace += embedding_dim) {
    means.rows[means.count++] = workspace;
    for (int64_t k = 0; k < embedding_dim; k += kLanes) {
      VecF32 sum = Load(src.rows[start] + k);
      for (int i = 1; i < group_size; ++i) sum += Load(src.rows[start + i] + k);
      Store(workspace + k, sum * inverse_group_size);
    }
  }
}

// Context words share their targets, so an update is three small GEMMs (Ji et al. 2016).
TF_NLM_INLINE void Word2vecStep(const Word2vecParams& params, int64_t example, float* workspace) {
  const int64_t embedding_dim = params.embedding_dim;
  RowList context, output_rows, hidden;
  for (int position = params.window_starts[example]; position < params.window_ends[example];
       ++position) {
    if (position != example) {
      context.rows[context.count++] =
          params.input_embeddings + params.word_ids[position] * embedding_dim;
    }
  }
  float labels[kMaxTargetCount];
  for (int i = 0; i < params.targets_per_example; ++i) {
    const int32_t target = params.binary_targets[example * params.targets_per_example + i];
    if (target < 0) continue;
    labels[output_rows.count] = target % 2;
    output_rows.rows[output_rows.count++] = params.output_embeddings + target / 2 * embedding_dim;
  }
  if (!context.count || !output_rows.count) return;

  ComputeGroupMeans(context, params.is_cbow ? context.count : 1, embedding_dim, workspace, hidden);
  // [hidden.count, output_rows.count] plus one vector of padding. Holds the logits at first.
  float* scaled_errors = workspace + kMaxContextSize * embedding_dim;
  ComputePairwiseDots(hidden, output_rows, embedding_dim, scaled_errors);
  const int logit_count = hidden.count * output_rows.count;
  Store(scaled_errors + logit_count, VecF32{});
  for (int i = 0; i < logit_count; i += kLanes) {
    Store(scaled_errors + i, Sigmoid(Load(scaled_errors + i)));
  }
  for (int i = 0; i < logit_count; i += output_rows.count) {
    for (int j = 0; j < output_rows.count; ++j) {
      scaled_errors[i + j] = params.learning_rates[example] * (labels[j] - scaled_errors[i + j]);
    }
  }
  // As in the original word2vec, each CBOW context word receives the full gradient of the mean.
  AccumulateWeightedRows(output_rows, scaled_errors, params.is_cbow ? 0 : output_rows.count, 1,
                         embedding_dim, context);
  AccumulateWeightedRows(hidden, scaled_errors, 1, output_rows.count, embedding_dim, output_rows);
}

void TrainWord2vec(const Word2vecParams& params, Range examples, float* workspace) {
  constexpr int kPrefetchDistance = 8;
  for (int64_t example = examples.start; example < examples.start + examples.count; ++example) {
    const int64_t prefetch_word =
        params.word_ids[Min(example + kPrefetchDistance, params.example_count - 1)];
    PrefetchRow(params.input_embeddings + prefetch_word * params.embedding_dim,
                params.embedding_dim);
    const int32_t* next_targets =
        params.binary_targets +
        Min(example + 1, params.example_count - 1) * params.targets_per_example;
    for (int i = 0; i < params.targets_per_example; ++i) {
      if (next_targets[i] >= 0) {
        PrefetchRow(params.output_embeddings + next_targets[i] / 2 * params.embedding_dim,
                    params.embedding_dim);
      }
    }
    Word2vecStep(params, example, workspace);
  }
}

void TrainGlove(const GloveParams& params, Range examples) {
  constexpr int kPrefetchDistance = 4;
  const int64_t embedding_dim = params.embedding_dim;
  for (int64_t example = examples.start; example < examples.start + examples.count; ++example) {
    const int64_t prefetch_example = Min(example + kPrefetchDistance, params.example_count - 1);
    float* rows[2];
    float* bias_and_accumulator[2];
    for (int side = 0; side < 2; ++side) {
      const int64_t prefetch_row = params.cooccurrences[2 * prefetch_example + side];
      PrefetchRow(params.embeddings + prefetch_row * embedding_dim, embedding_dim);
      __builtin_prefetch(params.bias_and_accumulator + 2 * prefetch_row, 1);
      const int64_t row = params.cooccurrences[2 * example + side];
      rows[side] = params.embeddings + row * embedding_dim;
      bias_and_accumulator[side] = params.bias_and_accumulator + 2 * row;
    }
    VecF32 dot{}, squared_norms[2] = {};
    for (int64_t k = 0; k < embedding_dim; k += kLanes) {
      const VecF32 a = Load(rows[0] + k), b = Load(rows[1] + k);
      dot += a * b;
      squared_norms[0] += a * a;
      squared_norms[1] += b * b;
    }
    const float error = HorizontalSum(dot) + bias_and_accumulator[0][0] +
                        bias_and_accumulator[1][0] - params.targets[example];
    const float grad_error = params.weights[example] * error;
    params.losses[example] = grad_error * error;
    float step_sizes[2];
    for (int side = 0; side < 2; ++side) {
      // The gradient is grad_error times the other row, extended by 1 for the bias.
      const float mean_square =
          grad_error * grad_error * (HorizontalSum(squared_norms[1 - side]) + 1) / embedding_dim;
      float& accumulator = bias_and_accumulator[side][1];
      accumulator += mean_square;
      step_sizes[side] = params.learning_rate * grad_error / __builtin_sqrtf(accumulator);
      bias_and_accumulator[side][0] -= step_sizes[side];
    }
    for (int64_t k = 0; k < embedding_dim; k += kLanes) {
      const VecF32 a = Load(rows[0] + k), b = Load(rows[1] + k);
      Store(rows[0] + k, a - step_sizes[0] * b);
      Store(rows[1] + k, b - step_sizes[1] * a);
    }
  }
}

}  // namespace
}  // namespace tf_nlm::cpu

#endif  // TF_NLM_CPU_MICROKERNELS_WORD_VECTORS_H_
