// Device-independent parameters of the cross-entropy kernels. Matrices are dense and row-major.
// The loss of a token with logits z and label y, where lse = log sum exp z, is
//
//   lse - (1 - label_smoothing) z[y] - label_smoothing mean(z) + z_loss lse^2
#ifndef TF_NLM_CROSS_ENTROPY_H_
#define TF_NLM_CROSS_ENTROPY_H_

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define TF_NLM_HOST_DEVICE __host__ __device__ inline
#else
#define TF_NLM_HOST_DEVICE inline
#endif

namespace tf_nlm {

enum class DataType { kFloat32, kBfloat16, kFloat16 };

// The sampled gradient keeps every probability at or above this threshold exactly.
constexpr float kSamplingThreshold = 1.0f / 128;

// log sum exp = max + log_sum. The terms are kept separate because their sum loses the precision
// that the softmax needs when logits are large.
struct LogSumExp {
  float max;
  float log_sum;
};

struct CrossEntropyOptions {
  int64_t ignore_class;
  float label_smoothing;
  float z_loss;

  TF_NLM_HOST_DEVICE float ComputeLoss(LogSumExp lse, float label_logit, float mean_logit) const {
    const float log_partition = lse.max + lse.log_sum;
    float loss = (lse.max - label_logit) * (1 - label_smoothing) + lse.log_sum;
    // The mean is -inf when a class is masked, and 0 * inf is NaN.
    if (label_smoothing != 0) loss += label_smoothing * (lse.max - mean_logit);
    if (z_loss != 0) loss += z_loss * log_partition * log_partition;
    return loss;
  }

  // The gradient with respect to the logits is
  //   softmax_coefficient softmax(z) - label_coefficient one_hot(y) - uniform_coefficient
  TF_NLM_HOST_DEVICE float GetSoftmaxCoefficient(LogSumExp lse) const {
    return 1 + 2 * z_loss * (lse.max + lse.log_sum);
  }
  TF_NLM_HOST_DEVICE float GetLabelCoefficient() const { return 1 - label_smoothing; }
  TF_NLM_HOST_DEVICE float GetUniformCoefficient(int64_t vocab_size) const {
    return label_smoothing / vocab_size;
  }
};

struct SoftmaxCrossEntropyParams {
  int64_t token_count;
  int64_t vocab_size;
  CrossEntropyOptions options;
  DataType dtype;
  const int64_t* labels;  // [token_count]
  const void* logits;     // [token_count, vocab_size]

  // The forward kernel writes the gradient while the row is in cache, before the upstream gradient
  // is known. It uses this provisional scale, that of a mean, and the backward kernel rescales rows
  // whose weight differs. In float16, 1 / token_count would underflow small probabilities.
  TF_NLM_HOST_DEVICE float GetProvisionalLossScale() const {
    return dtype == DataType::kFloat16 ? 64.0f : 1.0f / token_count;
  }
  TF_NLM_HOST_DEVICE float GetRescaleFactor(int64_t token, const float* loss_weights) const {
    return labels[token] == options.ignore_class ? 1
                                                 : loss_weights[token] / GetProvisionalLossScale();
  }
};

// logits = hidden embeddings^T + bias. The gradients are those of sum(loss_weights * losses); a
// null gradient is not computed.
struct LinearCrossEntropyParams {
  int64_t token_count;
  int64_t vocab_size;
  int64_t hidden_size;
  CrossEntropyOptions options;
  DataType dtype;                // Of `hidden` and `embeddings`.
  const int64_t* labels;         // [token_count]
  const void* hidden;            // [token_count, hidden_size]
  const void* embeddings;        // [vocab_size, hidden_size]
  const float* bias;             // [vocab_size]
  const float* loss_weights;     // [token_count]
  const float* uniform_samples;  // [token_count] in [0, 1); null for the exact gradient

  float* losses;           // [token_count]
  float* grad_hidden;      // [token_count, hidden_size]
  float* grad_embeddings;  // [vocab_size, hidden_size]
  float* grad_bias;        // [vocab_size]

  bool RequiresGradient() const { return grad_hidden || grad_embeddings || grad_bias; }
};

}  // namespace tf_nlm

#endif  // TF_NLM_CROSS_ENTROPY_H_
