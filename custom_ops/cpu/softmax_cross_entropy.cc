// Softmax cross-entropy on materialized logits. The loss and gradient together take one read and
// one write of main memory.
#include <algorithm>

#include "custom_ops/cpu/kernels.h"

namespace tf_nlm::cpu {
namespace {

int64_t GetRowBytes(const SoftmaxCrossEntropyParams& params) {
  return params.vocab_size * (params.dtype == DataType::kFloat32 ? 4 : 2);
}

// Calls visit(token, in, out) with float32 rows; 16-bit rows are converted through a scratch row.
// `out` is null if `output` is null.
template <typename Visitor>
void ForEachRow(const CpuContext& context, const SoftmaxCrossEntropyParams& params, void* output,
                Visitor visit) {
  const bool is_half = params.dtype != DataType::kFloat32;
  float* scratch = is_half ? context.allocate(context.thread_count * params.vocab_size) : nullptr;
  const double cost = 1.0 * params.token_count * params.vocab_size;
  // Large chunks keep two threads from faulting on the same huge page of the output.
  const int64_t chunk_size = std::max<int64_t>(1, params.token_count / (8 * context.thread_count));
  context.ParallelFor(
      CeilDiv(params.token_count, chunk_size), cost, [&](int64_t index, int worker) {
        const int64_t end = std::min(params.token_count, (index + 1) * chunk_size);
        for (int64_t token = index * chunk_size; token < end; ++token) {
          const void* in = static_cast<const char*>(params.logits) + token * GetRowBytes(params);
          void* out = output ? static_cast<char*>(output) + token * GetRowBytes(params) : nullptr;
          if (!is_half) {
            visit(token, static_cast<const float*>(in), static_cast<float*>(out));
            continue;
          }
          float* float_row = scratch + worker * params.vocab_size;
          context.microkernels.convert_to_float32(params.dtype, in, params.vocab_size, float_row);
          visit(token, float_row, out ? float_row : nullptr);
          if (out) {
            context.microkernels.convert_from_float32(params.dtype, float_row, params.vocab_size,
                                                      out);
          }
        }
      });
}

}  // namespace

void SoftmaxCrossEntropy(const CpuContext& context, const SoftmaxCrossEntropyParams& params,
                         float* losses, void* grad_logits) {
  const CrossEntropyOptions& options = params.options;
  const int64_t vocab_size = params.vocab_size;
  ForEachRow(context, params, grad_logits, [&](int64_t token, const float* logits, float* out) {
    const int64_t label = params.labels[token];
    if (label == options.ignore_class) {
      losses[token] = 0;
      if (out) std::fill_n(out, vocab_size, 0.0f);
      return;
    }
    const float label_logit = logits[label];
    float sum = 0;
    const LogSumExp lse = context.microkernels.log_sum_exp_row(
        logits, vocab_size, out, options.label_smoothing != 0 ? &sum : nullptr);
    losses[token] = options.ComputeLoss(lse, label_logit, sum / vocab_size);
    if (!out) return;
    const double loss_scale = params.GetProvisionalLossScale();
    const double scale = options.GetSoftmaxCoefficient(lse) * std::exp(-double{lse.log_sum});
    context.microkernels.scale_row(out, vocab_size, loss_scale * scale,
                                   loss_scale * options.GetUniformCoefficient(vocab_size), out);
    out[label] -= loss_scale * options.GetLabelCoefficient();
  });
}

void RescaleSoftmaxGradient(const CpuContext& context, const SoftmaxCrossEntropyParams& params,
                            const float* loss_weights, void* grad_logits) {
  ForEachRow(context, params, grad_logits, [&](int64_t token, const float* in, float* out) {
    context.microkernels.scale_row(in, params.vocab_size,
                                   params.GetRescaleFactor(token, loss_weights), 0, out);
  });
}

}  // namespace tf_nlm::cpu
