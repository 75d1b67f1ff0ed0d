// An LSTM over a whole sequence. Panels of units are partitioned across threads, so each thread
// keeps its slice of the recurrent weights in cache. Threads synchronize once per time step.
#include <algorithm>
#include <iterator>

#include "custom_ops/cpu/kernels.h"

namespace tf_nlm::cpu {
namespace {

constexpr int kRowBlockSize = 48;

// Calls pack(unit_start, unit_count, packed) for each panel of units. Then, for each step, calls
// run_step(step, unit_start, unit_count, packed, row_start, row_count) per panel and row block.
template <typename Pack, typename RunStep>
void ForEachTimeStep(const CpuContext& context, const LstmParams& params, int64_t step_count,
                     Pack pack, RunStep run_step) {
  const int panel_width = context.microkernels.panel_width;
  const int64_t panel_count = CeilDiv(params.hidden_size, panel_width),
                panel_size = kGateCount * params.hidden_size * panel_width;
  float* packed = context.allocate(panel_count * panel_size);
  const double cost = 1.0 * std::max<int64_t>(params.batch_size, 4) * panel_count * panel_size / 16;
  context.ParallelForSteps(step_count + 1, panel_count, cost, [&](int64_t step, int64_t index) {
    const int64_t unit_start = index * panel_width;
    const int unit_count = std::min<int64_t>(panel_width, params.hidden_size - unit_start);
    if (step == 0) return pack(unit_start, unit_count, packed + index * panel_size);
    for (int64_t row = 0; row < params.batch_size; row += kRowBlockSize) {
      const int row_count = std::min<int64_t>(kRowBlockSize, params.batch_size - row);
      run_step(step - 1, unit_start, unit_count, packed + index * panel_size, row, row_count);
    }
  });
}

}  // namespace

void LstmForward(const CpuContext& context, const LstmParams& params,
                 const LstmForwardBuffers& buffers) {
  const MicroKernelTable& microkernels = context.microkernels;
  const int64_t hidden_size = params.hidden_size, sequence_length = params.sequence_length,
                panel_width = microkernels.panel_width;
  // `packed` is [kGateCount, hidden_size, panel_width].
  const auto pack = [&](int64_t unit_start, int unit_count, float* packed) {
    for (int64_t k = 0; k < hidden_size; ++k) {
      for (int gate = 0; gate < kGateCount; ++gate) {
        const float* src = params.kernel + (k * kGateCount + gate) * hidden_size + unit_start;
        float* dst = packed + (gate * hidden_size + k) * panel_width;
        std::copy_n(src, unit_count, dst);
        std::fill_n(dst + unit_count, panel_width - unit_count, 0.0f);
      }
    }
  };
  // Returns the state of sequence `row` before `step`.
  const auto get_previous_state = [&](int64_t step, int64_t row, const float* initial_state,
                                      const float* states) {
    return step == 0 ? initial_state + row * hidden_size
                     : states + (row * sequence_length + step - 1) * hidden_size;
  };
  const auto run_step = [&](int64_t step, int64_t unit_start, int unit_count, const float* packed,
                            int64_t row_start, int row_count) {
    float recurrent_projection[kGateCount][kRowBlockSize * kMaxPanelWidth];
    for (int gate = 0; gate < kGateCount; ++gate) {
      microkernels.gemm_panel(
          get_previous_state(step, row_start, params.initial_hidden_state, buffers.outputs),
          step == 0 ? hidden_size : sequence_length * hidden_size, 1, row_count, hidden_size,
          packed + gate * hidden_size * panel_width, recurrent_projection[gate]);
    }
    for (int64_t row = row_start; row < row_start + row_count; ++row) {
      const int64_t offset = (row * sequence_length + step) * hidden_size;
      const float* previous_cell_state =
          get_previous_state(step, row, params.initial_cell_state, buffers.cell_states) +
          unit_start;
      LstmSlice slice{};
      slice.unit_count = unit_count;
      slice.gate_stride = hidden_size;
      slice.gates_in = buffers.projected_inputs + kGateCount * offset + unit_start;
      slice.gates_out = buffers.gates + kGateCount * offset + unit_start;
      slice.previous_cell_state = previous_cell_state;
      float* outputs = buffers.outputs + offset + unit_start;
      float* cell_states = buffers.cell_states + offset + unit_start;
      microkernels.lstm_step(slice, &recurrent_projection[0][(row - row_start) * panel_width],
                             std::size(recurrent_projection[0]), cell_states, outputs);
      if (params.mask[row * sequence_length + step]) continue;
      std::copy_n(
          get_previous_state(step, row, params.initial_hidden_state, buffers.outputs) + unit_start,
          unit_count, outputs);
      std::copy_n(previous_cell_state, unit_count, cell_states);
    }
  };
  ForEachTimeStep(context, params, sequence_length, pack, run_step);
  for (int64_t row = 0; row < params.batch_size; ++row) {
    const int64_t offset = row * hidden_size;
    std::copy_n(
        get_previous_state(sequence_length, row, params.initial_hidden_state, buffers.outputs),
        hidden_size, buffers.final_hidden_state + offset);
    std::copy_n(
        get_previous_state(sequence_length, row, params.initial_cell_state, buffers.cell_states),
        hidden_size, buffers.final_cell_state + offset);
  }
}

void LstmBackward(const CpuContext& context, const LstmParams& params,
                  const LstmBackwardBuffers& buffers) {
  const MicroKernelTable& microkernels = context.microkernels;
  const int64_t hidden_size = params.hidden_size, sequence_length = params.sequence_length,
                panel_width = microkernels.panel_width;
  const int64_t gates_size = kGateCount * hidden_size;
  // The initial state's gradient buffers hold the running state gradients during the backward pass.
  std::copy_n(buffers.grad_final_hidden_state, params.batch_size * hidden_size,
              buffers.grad_initial_hidden_state);
  std::copy_n(buffers.grad_final_cell_state, params.batch_size * hidden_size,
              buffers.grad_initial_cell_state);
  // `packed` is [gates_size, panel_width].
  const auto pack = [&](int64_t unit_start, int unit_count, float* packed) {
    for (int64_t k = 0; k < gates_size; ++k) {
      for (int lane = 0; lane < panel_width; ++lane) {
        packed[k * panel_width + lane] =
            lane < unit_count ? params.kernel[(unit_start + lane) * gates_size + k] : 0;
      }
    }
  };
  const auto run_step = [&](int64_t completed_steps, int64_t unit_start, int unit_count,
                            const float* packed, int64_t row_start, int row_count) {
    // Counts down to -1, which stands for the initial state.
    const int64_t step = sequence_length - 1 - completed_steps;
    float recurrent_projection[kRowBlockSize * kMaxPanelWidth];
    if (completed_steps > 0) {
      microkernels.gemm_panel(
          buffers.grad_projected_inputs + (row_start * sequence_length + step + 1) * gates_size,
          sequence_length * gates_size, 1, row_count, gates_size, packed, recurrent_projection);
    }
    for (int64_t row = row_start; row < row_start + row_count; ++row) {
      float* grad_hidden_state = buffers.grad_initial_hidden_state + row * hidden_size + unit_start;
      if (completed_steps > 0) {
        microkernels.axpy(recurrent_projection + (row - row_start) * panel_width, unit_count, 1,
                          grad_hidden_state);
      }
      if (step < 0) continue;
      const int64_t offset = (row * sequence_length + step) * hidden_size;
      microkernels.axpy(buffers.grad_outputs + offset + unit_start, unit_count, 1,
                        grad_hidden_state);
      float* grad_gates = buffers.grad_projected_inputs + kGateCount * offset + unit_start;
      if (!params.mask[row * sequence_length + step]) {
        for (int gate = 0; gate < kGateCount; ++gate) {
          std::fill_n(grad_gates + gate * hidden_size, unit_count, 0.0f);
        }
        continue;
      }
      const float* previous_cell_state = step > 0 ? buffers.cell_states + offset - hidden_size
                                                  : params.initial_cell_state + row * hidden_size;
      LstmSlice slice{};
      slice.unit_count = unit_count;
      slice.gate_stride = hidden_size;
      slice.gates_in = buffers.gates + kGateCount * offset + unit_start;
      slice.gates_out = grad_gates;
      slice.previous_cell_state = previous_cell_state + unit_start;
      microkernels.lstm_step_backward(
          slice, buffers.cell_states + offset + unit_start, grad_hidden_state,
          buffers.grad_initial_cell_state + row * hidden_size + unit_start);
      std::fill_n(grad_hidden_state, unit_count, 0.0f);
    }
  };
  ForEachTimeStep(context, params, sequence_length + 1, pack, run_step);
}

}  // namespace tf_nlm::cpu
