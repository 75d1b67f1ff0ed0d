// Runs the CUDA kernels on TensorFlow's stream and allocator.
#include "custom_ops/cuda/kernels.h"
#include "custom_ops/tensorflow/op_kernels.h"
#include "tensorflow/core/platform/tensor_float_32_utils.h"
#include "xla/stream_executor/stream.h"

namespace tf_nlm {
namespace {

class GpuDevice : public OpAllocator {
 public:
  explicit GpuDevice(OpKernelContext* c)
      : OpAllocator(c),
        stream_(c->op_device_context()->stream()->platform_specific_handle().stream) {}

  absl::Status SoftmaxCrossEntropy(const SoftmaxCrossEntropyParams& params, float* losses,
                                   void* grad_logits) {
    return ToStatus(cuda::tf_nlm_softmax_cross_entropy(stream_, &params, losses, grad_logits));
  }

  // The weights are in device memory, so the CUDA kernel makes this check per row.
  static bool CanSkipRescale(const SoftmaxCrossEntropyParams&, const float*) { return false; }

  absl::Status RescaleSoftmaxGradient(const SoftmaxCrossEntropyParams& params,
                                      const float* loss_weights, void* grad_logits) {
    return ToStatus(
        cuda::tf_nlm_rescale_softmax_gradient(stream_, &params, loss_weights, grad_logits));
  }

  // The workspace is freed before the kernels finish. This is safe because TensorFlow reuses it
  // only for later work on the same stream.
  absl::Status LinearCrossEntropy(const LinearCrossEntropyParams& params) {
    const int64_t chunk_size = cuda::tf_nlm_get_chunk_size(&params);
    void* workspace = AllocateWorkspace(cuda::tf_nlm_get_workspace_bytes(&params, chunk_size));
    return ToStatus(cuda::tf_nlm_linear_cross_entropy(
        stream_, &params, chunk_size, workspace, tensorflow::tensor_float_32_execution_enabled()));
  }

 private:
  static absl::Status ToStatus(const char* error) {
    return error ? absl::InternalError(absl::StrCat("CUDA kernel: ", error)) : absl::OkStatus();
  }

  void* stream_;
};

using tensorflow::DEVICE_GPU;
REGISTER_KERNEL_BUILDER(Name("TfNlmSoftmaxCrossEntropy").Device(DEVICE_GPU),
                        SoftmaxCrossEntropyOp<GpuDevice>);
REGISTER_KERNEL_BUILDER(Name("TfNlmSoftmaxCrossEntropyGrad").Device(DEVICE_GPU),
                        SoftmaxCrossEntropyGradOp<GpuDevice>);
REGISTER_KERNEL_BUILDER(Name("TfNlmLinearCrossEntropy").Device(DEVICE_GPU),
                        LinearCrossEntropyOp<GpuDevice>);

}  // namespace
}  // namespace tf_nlm
