// The LSTM ops. They validate shapes, allocate outputs and pass raw pointers to a Device.
#ifndef TF_NLM_TENSORFLOW_LSTM_OPS_H_
#define TF_NLM_TENSORFLOW_LSTM_OPS_H_

#include "custom_ops/lstm.h"
#include "custom_ops/tensorflow/op_kernels.h"

namespace tf_nlm {

// Reads and validates the first five inputs, whose shapes are the same in both ops.
inline absl::Status ReadLstmParams(OpKernelContext* c, LstmParams* params) {
  const Tensor &kernel = c->input(1), &mask = c->input(4);
  TF_RETURN_IF_ERROR(CheckMatrix("kernel", kernel));
  if (mask.dims() != 2) {
    return absl::InvalidArgumentError(absl::StrCat(
        "mask must have shape [batch_size, sequence_length], not ", mask.shape().DebugString()));
  }
  const int64_t batch_size = mask.dim_size(0), sequence_length = mask.dim_size(1),
                hidden_size = kernel.dim_size(0);
  params->batch_size = batch_size;
  params->sequence_length = sequence_length;
  params->hidden_size = hidden_size;
  params->kernel = GetData<float>(kernel);
  params->initial_hidden_state = GetData<float>(c->input(2));
  params->initial_cell_state = GetData<float>(c->input(3));
  params->mask = GetData<bool>(mask);
  TF_RETURN_IF_ERROR(CheckShape("kernel", kernel, {hidden_size, kGateCount * hidden_size}));
  TF_RETURN_IF_ERROR(CheckShape("initial_hidden_state", c->input(2), {batch_size, hidden_size}));
  TF_RETURN_IF_ERROR(CheckShape("initial_cell_state", c->input(3), {batch_size, hidden_size}));
  return CheckShape("projected_inputs", c->input(0),
                    {batch_size, sequence_length, kGateCount * hidden_size});
}

template <typename Device>
class LstmOp : public StatusOp {
 public:
  using StatusOp::StatusOp;

  absl::Status Run(OpKernelContext* c) override {
    LstmParams params{};
    TF_RETURN_IF_ERROR(ReadLstmParams(c, &params));
    const TensorShape sequence_shape = {params.batch_size, params.sequence_length,
                                        params.hidden_size};
    const TensorShape& state_shape = c->input(2).shape();
    Device device(c);
    LstmForwardBuffers buffers{};
    buffers.projected_inputs = GetData<float>(c->input(0));
    buffers.outputs = device.AllocateOutput(0, sequence_shape);
    buffers.final_hidden_state = device.AllocateOutput(1, state_shape);
    buffers.final_cell_state = device.AllocateOutput(2, state_shape);
    buffers.gates = device.AllocateOutput(3, c->input(0).shape(), /*reusable_input=*/0);
    buffers.cell_states = device.AllocateOutput(4, sequence_shape);
    return device.LstmForward(params, buffers);
  }
};

template <typename Device>
class LstmGradOp : public StatusOp {
 public:
  using StatusOp::StatusOp;

  absl::Status Run(OpKernelContext* c) override {
    LstmParams params{};
    TF_RETURN_IF_ERROR(ReadLstmParams(c, &params));
    const TensorShape sequence_shape = {params.batch_size, params.sequence_length,
                                        params.hidden_size};
    const TensorShape& state_shape = c->input(2).shape();
    TF_RETURN_IF_ERROR(CheckShape("cell_states", c->input(5), sequence_shape));
    TF_RETURN_IF_ERROR(CheckShape("grad_outputs", c->input(6), sequence_shape));
    TF_RETURN_IF_ERROR(CheckShape("grad_final_hidden_state", c->input(7), state_shape));
    TF_RETURN_IF_ERROR(CheckShape("grad_final_cell_state", c->input(8), state_shape));
    Device device(c);
    LstmBackwardBuffers buffers{};
    buffers.gates = GetData<float>(c->input(0));
    buffers.cell_states = GetData<float>(c->input(5));
    buffers.grad_outputs = GetData<float>(c->input(6));
    buffers.grad_final_hidden_state = GetData<float>(c->input(7));
    buffers.grad_final_cell_state = GetData<float>(c->input(8));
    buffers.grad_projected_inputs =
        device.AllocateOutput(0, c->input(0).shape(), /*reusable_input=*/0);
    buffers.grad_initial_hidden_state = device.AllocateOutput(1, state_shape);
    buffers.grad_initial_cell_state = device.AllocateOutput(2, state_shape);
    return device.LstmBackward(params, buffers);
  }
};

}  // namespace tf_nlm

#endif  // TF_NLM_TENSORFLOW_LSTM_OPS_H_
