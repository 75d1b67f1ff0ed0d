// Parameters of the attention kernels. For each sequence and head,
//
//   outputs = dropout(softmax(queries keys^T / sqrt(head_dim) + key_bias)) values
//
// With `is_causal`, the queries align with the last key positions and later keys are masked.
#ifndef TF_NLM_ATTENTION_H_
#define TF_NLM_ATTENTION_H_

#include <cstdint>

namespace tf_nlm {

struct AttentionParams {
  int64_t batch_size, head_count, query_length, key_length, head_dim;
  const float* queries;   // [batch_size, query_length, head_count, head_dim], like the outputs
  const float* keys;      // [batch_size, head_count, key_length, head_dim]
  const float* values;    // [batch_size, head_count, key_length, head_dim]
  const float* key_bias;  // [batch_size, key_length]
  bool is_causal;
  float dropout_rate;
  uint32_t seed;
};

// `grad_x` has the shape of `x`.
struct AttentionBackwardBuffers {
  const float* grad_outputs;
  float* grad_queries;
  float* grad_keys;
  float* grad_values;
};

}  // namespace tf_nlm

#endif  // TF_NLM_ATTENTION_H_
