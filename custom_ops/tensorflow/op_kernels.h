// Device-independent op kernels. They validate shapes, allocate outputs and pass raw pointers to a
// Device: an OpAllocator subclass that is constructed from the context and runs the kernels.
#ifndef TF_NLM_TENSORFLOW_OP_KERNELS_H_
#define TF_NLM_TENSORFLOW_OP_KERNELS_H_

#include "absl/strings/str_cat.h"
#include "custom_ops/cross_entropy.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_nlm {

using tensorflow::OpKernel;
using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::TensorShape;

template <typename T>
T* GetData(const Tensor& tensor) {
  return static_cast<T*>(tensor.data());
}

inline absl::Status CheckShape(const char* name, const Tensor& tensor,
                               const TensorShape& expected_shape) {
  if (tensor.shape() == expected_shape) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(name, " must have shape ",
                                                 expected_shape.DebugString(), ", not ",
                                                 tensor.shape().DebugString()));
}

inline absl::Status CheckMatrix(const char* name, const Tensor& tensor) {
  if (tensor.dims() == 2 && tensor.dim_size(1) > 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      name, " must be a matrix with at least one column, not ", tensor.shape().DebugString()));
}

// Allocates an op's outputs, and workspace that is freed with this object. Throws std::bad_alloc.
class OpAllocator {
 public:
  // Buffers of at least `min_large_bytes` come from `large_allocator` unless it is null.
  explicit OpAllocator(OpKernelContext* c, tensorflow::Allocator* large_allocator = nullptr,
                       size_t min_large_bytes = 0)
      : context_(c), large_allocator_(large_allocator), min_large_bytes_(min_large_bytes) {}

  // The output reuses the buffer of input `reusable_input` if that has no other reference.
  float* AllocateOutput(int index, const TensorShape& shape, int reusable_input = -1) {
    Tensor* output;
    if (reusable_input < 0 ||
        !context_->forward_input_to_output_with_shape(reusable_input, index, shape, &output)) {
      context_->set_output(index, Allocate(context_->expected_output_dtype(index), shape));
    }
    return GetData<float>(*context_->mutable_output(index));
  }

  void* AllocateWorkspace(int64_t bytes) {
    return workspace_.emplace_back(Allocate(tensorflow::DT_UINT8, {bytes})).data();
  }

 private:
  Tensor Allocate(tensorflow::DataType type, const TensorShape& shape) {
    Tensor tensor;
    if (large_allocator_ &&
        size_t(shape.num_elements()) * tensorflow::DataTypeSize(type) >= min_large_bytes_) {
      tensor = Tensor(large_allocator_, type, shape);
      if (tensor.IsInitialized()) return tensor;
    } else if (context_->allocate_temp(type, shape, &tensor).ok()) {
      return tensor;
    }
    throw std::bad_alloc();
  }

  OpKernelContext* context_;
  tensorflow::Allocator* large_allocator_;
  size_t min_large_bytes_;
  std::vector<Tensor> workspace_;
};

// An op whose Run returns a status. std::bad_alloc becomes a ResourceExhausted error.
class StatusOp : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* c) final {
    try {
      OP_REQUIRES_OK(c, Run(c));
    } catch (const std::bad_alloc&) {
      c->SetStatus(absl::ResourceExhaustedError("out of memory for the op's outputs or workspace"));
    }
  }

 protected:
  virtual absl::Status Run(OpKernelContext* c) = 0;
};

inline DataType ConvertDataType(tensorflow::DataType dtype) {
  if (dtype == tensorflow::DT_FLOAT) return DataType::kFloat32;
  return dtype == tensorflow::DT_BFLOAT16 ? DataType::kBfloat16 : DataType::kFloat16;
}

class CrossEntropyOp : public StatusOp {
 public:
  explicit CrossEntropyOp(OpKernelConstruction* c) : StatusOp(c) {
    OP_REQUIRES_OK(c, c->GetAttr("ignore_class", &options_.ignore_class));
    OP_REQUIRES_OK(c, c->GetAttr("label_smoothing", &options_.label_smoothing));
    OP_REQUIRES_OK(c, c->GetAttr("z_loss", &options_.z_loss));
    tensorflow::TryGetNodeAttr(c->def(), "with_gradients", &with_gradients_);
    dtype_ = ConvertDataType(c->input_type(1));
  }

 protected:
  absl::Status ReadSoftmaxParams(OpKernelContext* c, SoftmaxCrossEntropyParams* params) const {
    const Tensor &labels = c->input(0), &logits = c->input(1);
    TF_RETURN_IF_ERROR(CheckMatrix("logits", logits));
    params->token_count = logits.dim_size(0);
    params->vocab_size = logits.dim_size(1);
    params->options = options_;
    params->dtype = dtype_;
    params->labels = GetData<int64_t>(labels);
    params->logits = logits.data();
    return CheckShape("labels", labels, {params->token_count});
  }

  // Allocates output `index`, the gradient of input `index`. If the graph does not use it, the
  // output is empty and the result is null.
  float* AllocateGradient(OpKernelContext* c, OpAllocator& allocator, int index,
                          bool reuses_input = false) const {
    if (with_gradients_ && c->output_required(index)) {
      return allocator.AllocateOutput(index, c->input(index).shape(), reuses_input ? index : -1);
    }
    allocator.AllocateOutput(index, {0});
    return nullptr;
  }

  CrossEntropyOptions options_;
  DataType dtype_;
  bool with_gradients_ = false;
};

template <typename Device>
class SoftmaxCrossEntropyOp : public CrossEntropyOp {
 public:
  using CrossEntropyOp::CrossEntropyOp;

  absl::Status Run(OpKernelContext* c) override {
    SoftmaxCrossEntropyParams params{};
    TF_RETURN_IF_ERROR(ReadSoftmaxParams(c, &params));
    Device device(c);
    return device.SoftmaxCrossEntropy(params, device.AllocateOutput(0, {params.token_count}),
                                      AllocateGradient(c, device, 1, /*reuses_input=*/true));
  }
};

template <typename Device>
class SoftmaxCrossEntropyGradOp : public CrossEntropyOp {
 public:
  using CrossEntropyOp::CrossEntropyOp;

  absl::Status Run(OpKernelContext* c) override {
    SoftmaxCrossEntropyParams params{};
    TF_RETURN_IF_ERROR(ReadSoftmaxParams(c, &params));
    TF_RETURN_IF_ERROR(CheckShape("grad_losses", c->input(2), {params.token_count}));
    const float* loss_weights = GetData<float>(c->input(2));
    if (Device::CanSkipRescale(params, loss_weights)) {
      c->set_output(0, c->input(1));
      return absl::OkStatus();
    }
    Device device(c);
    return device.RescaleSoftmaxGradient(params, loss_weights,
                                         device.AllocateOutput(0, c->input(1).shape(), 1));
  }
};

template <typename Device>
class LinearCrossEntropyOp : public CrossEntropyOp {
 public:
  using CrossEntropyOp::CrossEntropyOp;

  absl::Status Run(OpKernelContext* c) override {
    const Tensor &labels = c->input(0), &hidden = c->input(1), &embeddings = c->input(2);
    const Tensor &bias = c->input(3), &loss_weights = c->input(4), &uniform_samples = c->input(5);
    TF_RETURN_IF_ERROR(CheckMatrix("hidden", hidden));
    TF_RETURN_IF_ERROR(CheckMatrix("table", embeddings));
    const int64_t token_count = hidden.dim_size(0), hidden_size = hidden.dim_size(1);
    const int64_t vocab_size = embeddings.dim_size(0);
    const bool is_sampled = uniform_samples.NumElements() > 0;
    TF_RETURN_IF_ERROR(
        CheckShape("table", embeddings, {std::max<int64_t>(vocab_size, 1), hidden_size}));
    TF_RETURN_IF_ERROR(CheckShape("labels", labels, {token_count}));
    TF_RETURN_IF_ERROR(CheckShape("bias", bias, {vocab_size}));
    TF_RETURN_IF_ERROR(CheckShape("weights", loss_weights, {token_count}));
    TF_RETURN_IF_ERROR(CheckShape("draws", uniform_samples, {is_sampled ? token_count : 0}));

    Device device(c);
    LinearCrossEntropyParams params{};
    params.token_count = token_count;
    params.vocab_size = vocab_size;
    params.hidden_size = hidden_size;
    params.options = options_;
    params.dtype = dtype_;
    params.labels = GetData<int64_t>(labels);
    params.hidden = hidden.data();
    params.embeddings = embeddings.data();
    params.bias = GetData<float>(bias);
    params.loss_weights = GetData<float>(loss_weights);
    params.uniform_samples = is_sampled ? GetData<float>(uniform_samples) : nullptr;
    params.losses = device.AllocateOutput(0, {token_count});
    params.grad_hidden = AllocateGradient(c, device, 1);
    params.grad_embeddings = AllocateGradient(c, device, 2);
    params.grad_bias = AllocateGradient(c, device, 3);
    return device.LinearCrossEntropy(params);
  }
};

}  // namespace tf_nlm

#endif  // TF_NLM_TENSORFLOW_OP_KERNELS_H_
