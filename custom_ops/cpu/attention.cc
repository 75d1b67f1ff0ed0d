// Attention, one panel of queries at a time. The attention weights stay in cache and are never
// materialized: the backward pass recomputes them with the same dropout mask. The micro-kernels are
// those of linear_cross_entropy.cc, with keys as the embeddings and queries as the tokens.
#include <algorithm>
#include <cmath>

#include "custom_ops/cpu/kernels.h"

namespace tf_nlm::cpu {
namespace {

// One panel of one head's queries. `batch_head` indexes the flattened [batch_size, head_count].
class QueryPanel {
 public:
  static int64_t GetWorkspaceSize(const AttentionParams& params) {
    return (2 * params.key_length + 2 * RoundUp(params.head_dim, kMaxPanelWidth)) * kMaxPanelWidth;
  }

  QueryPanel(const MicroKernelTable& microkernels, const AttentionParams& params,
             int64_t batch_head, int64_t panel_index, float* workspace)
      : microkernels_(microkernels),
        params_(params),
        head_dim_(params.head_dim),
        query_stride_(params.head_count * head_dim_),
        query_range_(Range::GetChunk(params.query_length, panel_index, microkernels.panel_width)),
        query_offset_((batch_head / params.head_count * params.query_length + query_range_.start) *
                          query_stride_ +
                      batch_head % params.head_count * head_dim_),
        key_offset_(batch_head * params.key_length * head_dim_),
        key_bias_(params.key_bias + batch_head / params.head_count * params.key_length),
        visible_key_count_(
            params.key_length -
            (params.is_causal ? params.query_length - query_range_.start - query_range_.count : 0)),
        dropout_{params.dropout_rate, params.seed,
                 static_cast<uint32_t>(batch_head * params.query_length + panel_index)},
        scale_(1 / std::sqrt(1.0f * head_dim_)),
        attention_weights_(workspace),
        grad_weights_(attention_weights_ + params.key_length * kMaxPanelWidth),
        packed_(grad_weights_ + params.key_length * kMaxPanelWidth),
        weighted_sum_(packed_ + RoundUp(head_dim_, kMaxPanelWidth) * kMaxPanelWidth) {}

  void Forward(float* outputs) {
    ComputeAttentionWeights();
    if (params_.dropout_rate > 0) {
      microkernels_.dropout_panel(dropout_, visible_key_count_, attention_weights_);
    }
    ComputeWeightedSum(params_.values, attention_weights_, 1, outputs);
  }

  void Backward(const AttentionBackwardBuffers& buffers, const float* zero_bias) {
    ComputeAttentionWeights();
    PackTransposed(buffers.grad_outputs, 1);
    microkernels_.compute_logits(
        {visible_key_count_, head_dim_, params_.values + key_offset_, zero_bias}, packed_,
        grad_weights_);
    if (params_.dropout_rate > 0) {
      microkernels_.dropout_panel(dropout_, visible_key_count_, grad_weights_);
    }
    microkernels_.softmax_backward_panel(attention_weights_, visible_key_count_, grad_weights_);
    if (params_.dropout_rate > 0) {
      microkernels_.dropout_panel(dropout_, visible_key_count_, attention_weights_);
    }
    AccumulateKeyGradient(attention_weights_, buffers.grad_outputs, 1, buffers.grad_values);
    AccumulateKeyGradient(grad_weights_, params_.queries, scale_, buffers.grad_keys);
    ComputeWeightedSum(params_.keys, grad_weights_, scale_, buffers.grad_queries);
  }

 private:
  // Writes attention_weights_[visible_key_count, panel_width].
  void ComputeAttentionWeights() {
    const int panel_width = microkernels_.panel_width;
    PackTransposed(params_.queries, scale_);
    microkernels_.compute_logits(
        {visible_key_count_, head_dim_, params_.keys + key_offset_, key_bias_}, packed_,
        attention_weights_);
    if (params_.is_causal) {
      // The key at the position of query `lane` is masked for all earlier queries.
      const int64_t diagonal_start = visible_key_count_ - query_range_.count;
      for (int lane = 1; lane < query_range_.count; ++lane) {
        std::fill_n(attention_weights_ + (diagonal_start + lane) * panel_width, lane, -INFINITY);
      }
    }
    float maxima[kMaxPanelWidth], sums[kMaxPanelWidth];
    microkernels_.exponentiate_panel(attention_weights_, visible_key_count_, attention_weights_,
                                     maxima, sums);
    for (int lane = 0; lane < panel_width; ++lane) sums[lane] = 1 / sums[lane];
    microkernels_.scale_panel(attention_weights_, visible_key_count_, sums, attention_weights_);
  }

  // Transposes and scales one row per query into packed_[head_dim, panel_width].
  void PackTransposed(const float* query_rows, float scale) {
    std::fill_n(packed_, head_dim_ * microkernels_.panel_width, 0.0f);
    for (int lane = 0; lane < query_range_.count; ++lane) {
      const float* src = query_rows + query_offset_ + lane * query_stride_;
      for (int64_t i = 0; i < head_dim_; ++i) {
        packed_[i * microkernels_.panel_width + lane] = src[i] * scale;
      }
    }
  }

  // query_rows = scale * coefficients^T key_rows
  void ComputeWeightedSum(const float* key_rows, const float* coefficients, float scale,
                          float* query_rows) {
    microkernels_.gemm_panel(key_rows + key_offset_, 1, head_dim_, head_dim_, visible_key_count_,
                             coefficients, weighted_sum_);
    for (int lane = 0; lane < query_range_.count; ++lane) {
      float* dst = query_rows + query_offset_ + lane * query_stride_;
      for (int64_t i = 0; i < head_dim_; ++i) {
        dst[i] = weighted_sum_[i * microkernels_.panel_width + lane] * scale;
      }
    }
  }

  // key_rows += scale * coefficients query_rows
  void AccumulateKeyGradient(const float* coefficients, const float* query_rows, float scale,
                             float* key_rows) {
    const int panel_width = microkernels_.panel_width;
    std::fill_n(packed_, RoundUp(head_dim_, panel_width) * panel_width, 0.0f);
    for (int64_t i = 0; i < head_dim_; i += panel_width) {
      for (int lane = 0; lane < query_range_.count; ++lane) {
        microkernels_.scale_row(query_rows + query_offset_ + lane * query_stride_ + i,
                                std::min<int64_t>(panel_width, head_dim_ - i), scale, 0,
                                packed_ + (i + lane) * panel_width);
      }
    }
    microkernels_.accumulate_grad_embeddings({visible_key_count_, head_dim_, nullptr, nullptr},
                                             coefficients, query_range_.count, packed_,
                                             key_rows + key_offset_);
  }

  const MicroKernelTable& microkernels_;
  const AttentionParams& params_;
  const int64_t head_dim_, query_stride_;
  const Range query_range_;
  const int64_t query_offset_, key_offset_;
  const float* const key_bias_;
  const int visible_key_count_;
  const DropoutParams dropout_;
  const float scale_;
  float* const attention_weights_;
  float* const grad_weights_;
  float* const packed_;
  float* const weighted_sum_;
};

double EstimateCost(const AttentionParams& params) {
  return params.batch_size * params.head_count * RoundUp(params.query_length, 16) / 8.0 *
         params.key_length * params.head_dim;
}

}  // namespace

void AttentionForward(const CpuContext& context, const AttentionParams& params, float* outputs) {
  const int64_t panel_count = CeilDiv(params.query_length, context.microkernels.panel_width);
  const int64_t workspace_size = QueryPanel::GetWorkspaceSize(params);
  float* workspace = context.allocate(context.thread_count * workspace_size);
  context.ParallelFor(params.batch_size * params.head_count * panel_count, EstimateCost(params),
                      [&](int64_t index, int worker) {
                        QueryPanel(context.microkernels, params, index / panel_count,
                                   index % panel_count, workspace + worker * workspace_size)
                            .Forward(outputs);
                      });
}

void AttentionBackward(const CpuContext& context, const AttentionParams& params,
                       const AttentionBackwardBuffers& buffers) {
  const int64_t panel_count = CeilDiv(params.query_length, context.microkernels.panel_width);
  const int64_t workspace_size = QueryPanel::GetWorkspaceSize(params);
  const int64_t floats_per_head = params.key_length * params.head_dim;
  float* workspace = context.allocate(context.thread_count * workspace_size);
  float* zero_bias = context.allocate(params.key_length);
  std::fill_n(zero_bias, params.key_length, 0.0f);
  context.ParallelFor(
      params.batch_size * params.head_count, 3 * EstimateCost(params),
      [&](int64_t batch_head, int worker) {
        std::fill_n(buffers.grad_keys + batch_head * floats_per_head, floats_per_head, 0.0f);
        std::fill_n(buffers.grad_values + batch_head * floats_per_head, floats_per_head, 0.0f);
        for (int64_t panel_index = 0; panel_index < panel_count; ++panel_index) {
          QueryPanel(context.microkernels, params, batch_head, panel_index,
                     workspace + worker * workspace_size)
              .Backward(buffers, zero_bias);
        }
      });
}

}  // namespace tf_nlm::cpu
