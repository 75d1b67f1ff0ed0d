// The dense and layer normalization ops. Both operate on the last axis of an input of any rank.
#ifndef TF_NLM_TENSORFLOW_DENSE_OPS_H_
#define TF_NLM_TENSORFLOW_DENSE_OPS_H_

#include "custom_ops/dense.h"
#include "custom_ops/tensorflow/op_kernels.h"

namespace tf_nlm {

inline absl::Status CheckLastAxis(const Tensor& x, int64_t size) {
  if (x.dims() > 0 && x.dim_size(x.dims() - 1) == size) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the last dimension of x must be ", size,
                                                 ", but x has shape ", x.shape().DebugString()));
}

inline int64_t GetRowCount(const Tensor& x) { return x.flat_inner_dims<float>().dimension(0); }

// The op definition restricts `name` to these values and "linear".
inline Activation ParseActivation(const std::string& name) {
  if (name == "relu") return Activation::kRelu;
  if (name == "tanh") return Activation::kTanh;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  return Activation::kLinear;
}

template <typename Device>
class DenseOp : public StatusOp {
 public:
  explicit DenseOp(OpKernelConstruction* c) : StatusOp(c) {
    std::string name;
    OP_REQUIRES_OK(c, c->GetAttr("activation", &name));
    OP_REQUIRES_OK(c, c->GetAttr("is_transposed", &is_transposed_));
    activation_ = ParseActivation(name);
  }

  absl::Status Run(OpKernelContext* c) override {
    const Tensor &x = c->input(0), &kernel = c->input(1), &bias = c->input(2);
    if (kernel.dims() != 2) {
      return absl::InvalidArgumentError(
          absl::StrCat("kernel must have rank 2, not ", kernel.dims()));
    }
    const int64_t k = kernel.dim_size(is_transposed_ ? 1 : 0);
    const int64_t n = kernel.dim_size(is_transposed_ ? 0 : 1);
    const bool has_bias = bias.NumElements() > 0;
    TF_RETURN_IF_ERROR(CheckLastAxis(x, k));
    TF_RETURN_IF_ERROR(CheckShape("bias", bias, {has_bias ? n : 0}));
    TensorShape shape = x.shape();
    shape.set_dim(x.dims() - 1, n);
    const bool stores_pre_activations = activation_ != Activation::kLinear && c->output_required(1);
    Device device(c);
    float* pre_activations =
        device.AllocateOutput(1, stores_pre_activations ? shape : TensorShape{0});
    DenseParams params{};
    params.m = GetRowCount(x);
    params.n = n;
    params.k = k;
    params.x = GetData<float>(x);
    params.kernel = GetData<float>(kernel);
    params.bias = has_bias ? GetData<float>(bias) : nullptr;
    params.is_transposed = is_transposed_;
    params.activation = activation_;
    params.outputs = device.AllocateOutput(0, shape);
    params.pre_activations = stores_pre_activations ? pre_activations : nullptr;
    return device.Dense(params);
  }

 private:
  Activation activation_;
  bool is_transposed_;
};

template <typename Device>
class LayerNormOp : public StatusOp {
 public:
  explicit LayerNormOp(OpKernelConstruction* c) : StatusOp(c) {
    OP_REQUIRES_OK(c, c->GetAttr("epsilon", &epsilon_));
  }

  absl::Status Run(OpKernelContext* c) override {
    const Tensor &x = c->input(0), &gamma = c->input(1), &beta = c->input(2);
    const int64_t hidden_size = gamma.NumElements();
    TF_RETURN_IF_ERROR(CheckLastAxis(x, hidden_size));
    TF_RETURN_IF_ERROR(CheckShape("beta", beta, {hidden_size}));
    Device device(c);
    LayerNormParams params{};
    params.row_count = GetRowCount(x);
    params.hidden_size = hidden_size;
    params.x = GetData<float>(x);
    params.gamma = GetData<float>(gamma);
    params.beta = GetData<float>(beta);
    params.epsilon = epsilon_;
    params.outputs = device.AllocateOutput(0, x.shape(), /*reusable_input=*/0);
    return device.LayerNorm(params);
  }

 private:
  float epsilon_;
};

}  // namespace tf_nlm

#endif  // TF_NLM_TENSORFLOW_DENSE_OPS_H_
