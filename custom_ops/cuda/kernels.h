// The CUDA kernels. They take device pointers and a stream, need no TensorFlow or CUDA header, and
// have C linkage so that any host can call them. Each returns null on success, or else an error
// message.
//
// Device code cannot raise, so an out-of-range label gives a NaN loss. Sampling would not speed up
// a dense GEMM, so `uniform_samples` is ignored and the gradient is exact.
#ifndef TF_NLM_CUDA_KERNELS_H_
#define TF_NLM_CUDA_KERNELS_H_

#include "custom_ops/cross_entropy.h"

namespace tf_nlm::cuda {

extern "C" {

// `grad_logits` is null, or has the dtype of the logits and may alias them.
const char* tf_nlm_softmax_cross_entropy(void* stream, const SoftmaxCrossEntropyParams* params,
                                         float* losses, void* grad_logits);

// Rescales the provisional gradient, passed as `params->logits`, to the actual `loss_weights`.
const char* tf_nlm_rescale_softmax_gradient(void* stream, const SoftmaxCrossEntropyParams* params,
                                            const float* loss_weights, void* grad_logits);

// The number of tokens per chunk of logits, and the size of the 256-byte aligned workspace for it.
int64_t tf_nlm_get_chunk_size(const LinearCrossEntropyParams* params);
int64_t tf_nlm_get_workspace_bytes(const LinearCrossEntropyParams* params, int64_t chunk_size);

const char* tf_nlm_linear_cross_entropy(void* stream, const LinearCrossEntropyParams* params,
                                        int64_t chunk_size, void* workspace, bool allow_tf32);

}  // extern "C"

}  // namespace tf_nlm::cuda

#endif  // TF_NLM_CUDA_KERNELS_H_
