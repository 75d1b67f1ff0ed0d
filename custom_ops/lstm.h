// Parameters of the LSTM kernels. Arrays are dense and row-major. At each time step,
//
//   input_gate, forget_gate, candidate, output_gate = split(projected_inputs + h kernel)
//   c = sigmoid(forget_gate) c + sigmoid(input_gate) tanh(candidate)
//   h = sigmoid(output_gate) tanh(c)
//
// Where `mask` is false, the hidden state h and the cell state c are carried over unchanged.
#ifndef TF_NLM_LSTM_H_
#define TF_NLM_LSTM_H_

#include <cstdint>

namespace tf_nlm {

constexpr int kGateCount = 4;

struct LstmParams {
  int64_t batch_size;
  int64_t sequence_length;
  int64_t hidden_size;
  const float* kernel;                // [hidden_size, 4 * hidden_size]
  const float* initial_hidden_state;  // [batch_size, hidden_size]
  const float* initial_cell_state;    // [batch_size, hidden_size]
  const bool* mask;                   // [batch_size, sequence_length]
};

struct LstmForwardBuffers {
  const float* projected_inputs;  // [batch_size, sequence_length, 4 * hidden_size]
  float* outputs;                 // [batch_size, sequence_length, hidden_size]
  float* final_hidden_state;      // [batch_size, hidden_size]
  float* final_cell_state;        // [batch_size, hidden_size]
  float* gates;                   // Activated. Shaped like `projected_inputs`, and may alias it.
  float* cell_states;             // [batch_size, sequence_length, hidden_size]
};

// `grad_x` has the shape of `x`.
struct LstmBackwardBuffers {
  const float* gates;
  const float* cell_states;
  const float* grad_outputs;
  const float* grad_final_hidden_state;
  const float* grad_final_cell_state;
  float* grad_projected_inputs;  // May alias `gates`.
  float* grad_initial_hidden_state;
  float* grad_initial_cell_state;
};

}  // namespace tf_nlm

#endif  // TF_NLM_LSTM_H_
