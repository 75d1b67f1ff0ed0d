// The CPU kernels, independent of TensorFlow. Labels must be in range or equal `ignore_class`.
#ifndef TF_NLM_CPU_KERNELS_H_
#define TF_NLM_CPU_KERNELS_H_

#include <cstddef>
#include <functional>
#include <string_view>
#include <vector>

#include "custom_ops/attention.h"
#include "custom_ops/cpu/microkernel_table.h"
#include "custom_ops/cross_entropy.h"
#include "custom_ops/lstm.h"

namespace tf_nlm::cpu {

// The micro-kernels, thread pool and allocator that the caller provides.
struct CpuContext {
  const MicroKernelTable& microkernels;
  int thread_count;
  // Calls work(worker) for each worker < worker_count <= thread_count, and waits. Workers that have
  // not started when worker 0 returns may be skipped.
  std::function<void(int worker_count, const std::function<void(int worker)>& work)> run_workers;
  // Returns 64-byte aligned memory that is valid until the kernel returns. Throws std::bad_alloc.
  std::function<float*(int64_t count)> allocate;

  // Calls task(index, worker) for each index < count. `cost` estimates the total CPU cycles; cheap
  // loops use fewer threads, because waking one is expensive.
  void ParallelFor(int64_t count, double cost, const std::function<void(int64_t, int)>& task) const;

  // Calls task(step, index) for each index < count, completing each step before the next. An index
  // stays on one thread where possible, for cache locality. `cost` is per step.
  void ParallelForSteps(int64_t step_count, int64_t count, double cost,
                        const std::function<void(int64_t, int64_t)>& task) const;
};

// Returns a table for each instruction set that this CPU supports, in order of preference.
std::vector<const MicroKernelTable*> GetSupportedMicroKernels();

// `grad_logits` is null, or has the dtype of the logits and may alias them.
void SoftmaxCrossEntropy(const CpuContext& context, const SoftmaxCrossEntropyParams& params,
                         float* losses, void* grad_logits);

// Rescales the provisional gradient, passed as `params.logits`, to the actual `loss_weights`.
void RescaleSoftmaxGradient(const CpuContext& context, const SoftmaxCrossEntropyParams& params,
                            const float* loss_weights, void* grad_logits);

// Supports float32 only.
void LinearCrossEntropy(const CpuContext& context, const LinearCrossEntropyParams& params);

void LstmForward(const CpuContext& context, const LstmParams& params,
                 const LstmForwardBuffers& buffers);
void LstmBackward(const CpuContext& context, const LstmParams& params,
                  const LstmBackwardBuffers& buffers);

void Dense(const CpuContext& context, const DenseParams& params);
void LayerNorm(const CpuContext& context, const LayerNormParams& params);

void AttentionForward(const CpuContext& context, const AttentionParams& params, float* outputs);
void AttentionBackward(const CpuContext& context, const AttentionParams& params,
                       const AttentionBackwardBuffers& buffers);

void TrainWord2vec(const CpuContext& context, const Word2vecParams& params);
void TrainGlove(const CpuContext& context, const GloveParams& params);

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

}  // namespace tf_nlm::cpu

#endif  // TF_NLM_CPU_KERNELS_H_
