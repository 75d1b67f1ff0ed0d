// Device-independent parameters of the dense and layer normalization kernels.
#ifndef TF_NLM_DENSE_H_
#define TF_NLM_DENSE_H_

#include <cstdint>

namespace tf_nlm {

enum class Activation { kLinear, kRelu, kTanh, kGelu, kGeluTanh };

// outputs = activation(pre_activations), where pre_activations = x kernel + bias.
struct DenseParams {
  int64_t m, n, k;
  const float* x;       // [m, k]
  const float* kernel;  // [k, n], or [n, k] if `is_transposed`
  const float* bias;    // [n], or null
  bool is_transposed;
  Activation activation;
  float* outputs;          // [m, n]
  float* pre_activations;  // [m, n], or null
};

struct LayerNormParams {
  int64_t row_count, hidden_size;
  const float* x;      // [row_count, hidden_size]
  const float* gamma;  // [hidden_size]
  const float* beta;   // [hidden_size]
  float epsilon;
  float* outputs;  // [row_count, hidden_size]; may alias `x`
};

}  // namespace tf_nlm

#endif  // TF_NLM_DENSE_H_
