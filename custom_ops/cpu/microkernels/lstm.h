// Micro-kernels of the LSTM cell.
#ifndef TF_NLM_CPU_MICROKERNELS_LSTM_H_
#define TF_NLM_CPU_MICROKERNELS_LSTM_H_

#include "custom_ops/cpu/microkernels/gemm_tile.h"

namespace tf_nlm::cpu {
namespace {

constexpr int kCandidateGate = 2;

void LstmStep(const LstmSlice& slice, const float* recurrent_projection, int64_t projection_stride,
              float* cell_state, float* hidden_state) {
  for (int start = 0; start < slice.unit_count; start += kLanes) {
    const LaneRange lanes = {start, slice.unit_count - start};
    VecF32 gates[4];
    TF_NLM_UNROLL
    for (int gate = 0; gate < 4; ++gate) {
      const VecF32 pre_activation = lanes.Load(slice.gates_in + gate * slice.gate_stride) +
                                    lanes.Load(recurrent_projection + gate * projection_stride);
      gates[gate] = gate == kCandidateGate ? Tanh(pre_activation) : Sigmoid(pre_activation);
      lanes.Store(slice.gates_out + gate * slice.gate_stride, gates[gate]);
    }
    const auto [input_gate, forget_gate, candidate, output_gate] = gates;
    const VecF32 new_cell_state =
        forget_gate * lanes.Load(slice.previous_cell_state) + input_gate * candidate;
    lanes.Store(cell_state, new_cell_state);
    lanes.Store(hidden_state, output_gate * Tanh(new_cell_state));
  }
}

void LstmStepBackward(const LstmSlice& slice, const float* cell_state,
                      const float* grad_hidden_state, float* grad_cell_state) {
  const int64_t stride = slice.gate_stride;
  for (int start = 0; start < slice.unit_count; start += kLanes) {
    const LaneRange lanes = {start, slice.unit_count - start};
    const float* in = slice.gates_in;
    const VecF32 input_gate = lanes.Load(in), forget_gate = lanes.Load(in + stride);
    const VecF32 candidate = lanes.Load(in + 2 * stride), output_gate = lanes.Load(in + 3 * stride);
    const VecF32 cell_activation = Tanh(lanes.Load(cell_state)),
                 grad_cell_activation = lanes.Load(grad_hidden_state) * output_gate;
    const VecF32 grad_new_cell_state =
        lanes.Load(grad_cell_state) +
        grad_cell_activation * (1 - cell_activation * cell_activation);
    float* out = slice.gates_out;
    lanes.Store(out, grad_new_cell_state * candidate * input_gate * (1 - input_gate));
    lanes.Store(out + stride, grad_new_cell_state * lanes.Load(slice.previous_cell_state) *
                                  forget_gate * (1 - forget_gate));
    lanes.Store(out + 2 * stride, grad_new_cell_state * input_gate * (1 - candidate * candidate));
    lanes.Store(out + 3 * stride, grad_cell_activation * cell_activation * (1 - output_gate));
    lanes.Store(grad_cell_state, grad_new_cell_state * forget_gate);
  }
}

}  // namespace
}  // namespace tf_nlm::cpu

#endif  // TF_NLM_CPU_MICROKERNELS_LSTM_H_
