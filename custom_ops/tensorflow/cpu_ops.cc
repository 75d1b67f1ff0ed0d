// Runs the CPU kernels on TensorFlow's thread pool.
#include <atomic>
#include <cstdlib>
#include <memory>
#include <thread>

#include "custom_ops/cpu/kernels.h"
#include "custom_ops/tensorflow/attention_ops.h"
#include "custom_ops/tensorflow/caching_allocator.h"
#include "custom_ops/tensorflow/dense_ops.h"
#include "custom_ops/tensorflow/lstm_ops.h"
#include "custom_ops/tensorflow/op_kernels.h"
#include "custom_ops/tensorflow/word_vector_ops.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/threadpool.h"

namespace tf_nlm {
namespace {

// Returns the table that TF_NLM_ISA names, or else the preferred one; null if the CPU does not
// support the requested instruction set. The variable is read once.
const cpu::MicroKernelTable* GetSelectedMicroKernels() {
  static const cpu::MicroKernelTable* const selected = []() -> const cpu::MicroKernelTable* {
    const char* requested = std::getenv("TF_NLM_ISA");
    for (const cpu::MicroKernelTable* microkernels : cpu::GetSupportedMicroKernels()) {
      if (!requested || !*requested || std::string_view(requested) == microkernels->name) {
        return microkernels;
      }
    }
    return nullptr;
  }();
  return selected;
}

absl::Status CheckInstructionSet() {
  if (GetSelectedMicroKernels()) return absl::OkStatus();
  std::string message = "TF_NLM_ISA names no instruction set of this processor; choose from:";
  for (const cpu::MicroKernelTable* microkernels : cpu::GetSupportedMicroKernels()) {
    absl::StrAppend(&message, " ", microkernels->name);
  }
  return absl::InvalidArgumentError(message);
}

// Waking a thread takes longer than a small kernel. The caller therefore runs worker 0, adds
// kClosed to `active_count` so that late workers skip the work, and spins until the active ones
// finish.
void RunOnThreadPool(tensorflow::thread::ThreadPool& pool, int worker_count,
                     const std::function<void(int)>& work) {
  constexpr int kClosed = 1 << 30;
  const auto active_count = std::make_shared<std::atomic<int>>(0);
  for (int worker = 1; worker < worker_count; ++worker) {
    pool.Schedule([active_count, worker, &work] {
      if (++*active_count < kClosed) work(worker);
      --*active_count;
    });
  }
  work(0);
  *active_count += kClosed;
  for (int spin_count = 0; *active_count > kClosed; ++spin_count) {
    if (spin_count > 10'000) std::this_thread::yield();
  }
}

class CpuDevice : public OpAllocator {
 public:
  explicit CpuDevice(OpKernelContext* c)
      : OpAllocator(c, CachingAllocator::Get(), CachingAllocator::kMinBytes), context_(c) {}

  absl::Status SoftmaxCrossEntropy(const SoftmaxCrossEntropyParams& params, float* losses,
                                   void* grad_logits) {
    TF_RETURN_IF_ERROR(Validate(params));
    cpu::SoftmaxCrossEntropy(CreateContext(), params, losses, grad_logits);
    return absl::OkStatus();
  }

  static bool CanSkipRescale(const SoftmaxCrossEntropyParams& params, const float* loss_weights) {
    for (int64_t token = 0; token < params.token_count; ++token) {
      if (params.GetRescaleFactor(token, loss_weights) != 1) return false;
    }
    return true;
  }

  absl::Status RescaleSoftmaxGradient(const SoftmaxCrossEntropyParams& params,
                                      const float* loss_weights, void* grad_logits) {
    TF_RETURN_IF_ERROR(Validate(params));
    cpu::RescaleSoftmaxGradient(CreateContext(), params, loss_weights, grad_logits);
    return absl::OkStatus();
  }

  absl::Status LinearCrossEntropy(const LinearCrossEntropyParams& params) {
    TF_RETURN_IF_ERROR(Validate(params));
    cpu::LinearCrossEntropy(CreateContext(), params);
    return absl::OkStatus();
  }

  absl::Status LstmForward(const LstmParams& params, const LstmForwardBuffers& buffers) {
    return Run(cpu::LstmForward, params, buffers);
  }
  absl::Status LstmBackward(const LstmParams& params, const LstmBackwardBuffers& buffers) {
    return Run(cpu::LstmBackward, params, buffers);
  }
  absl::Status Dense(const DenseParams& params) { return Run(cpu::Dense, params); }
  absl::Status LayerNorm(const LayerNormParams& params) { return Run(cpu::LayerNorm, params); }
  absl::Status AttentionForward(const AttentionParams& params, float* outputs) {
    return Run(cpu::AttentionForward, params, outputs);
  }
  absl::Status AttentionBackward(const AttentionParams& params,
                                 const AttentionBackwardBuffers& buffers) {
    return Run(cpu::AttentionBackward, params, buffers);
  }
  absl::Status TrainWord2vec(const Word2vecParams& params, int thread_count) {
    max_threads_ = thread_count;
    return Run(cpu::TrainWord2vec, params);
  }
  absl::Status TrainGlove(const GloveParams& params, int thread_count) {
    max_threads_ = thread_count;
    return Run(cpu::TrainGlove, params);
  }

 private:
  template <typename Kernel, typename... Arguments>
  absl::Status Run(Kernel kernel, const Arguments&... arguments) {
    TF_RETURN_IF_ERROR(CheckInstructionSet());
    kernel(CreateContext(), arguments...);
    return absl::OkStatus();
  }

  template <typename Params>
  absl::Status Validate(const Params& params) {
    for (int64_t token = 0; token < params.token_count; ++token) {
      const int64_t label = params.labels[token];
      if (label != params.options.ignore_class && (label < 0 || label >= params.vocab_size)) {
        return absl::InvalidArgumentError(
            absl::StrCat("label ", label, " at position ", token, " is outside the vocabulary [0, ",
                         params.vocab_size, ") and is not ignore_class"));
      }
    }
    return CheckInstructionSet();
  }

  cpu::CpuContext CreateContext() {
    const auto* pool = context_->device()->tensorflow_cpu_worker_threads();
    const auto run_workers = [pool](int worker_count, const std::function<void(int)>& work) {
      RunOnThreadPool(*pool->workers, worker_count, work);
    };
    const auto allocate = [this](int64_t count) {
      return static_cast<float*>(AllocateWorkspace(count * sizeof(float)));
    };
    const int thread_count =
        max_threads_ ? std::min(max_threads_, pool->num_threads) : pool->num_threads;
    return {*GetSelectedMicroKernels(), thread_count, run_workers, allocate};
  }

  OpKernelContext* context_;
  int max_threads_ = 0;  // No limit.
  // Matches the pool's threads, so that results do not depend on which thread computed them.
  tensorflow::port::ScopedFlushDenormal flush_denormals_;
};

class InstructionSetsOp : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* c) override {
    OP_REQUIRES_OK(c, CheckInstructionSet());
    c->set_output(0, Tensor(GetSelectedMicroKernels()->name));
    const auto supported = cpu::GetSupportedMicroKernels();
    Tensor* names;
    OP_REQUIRES_OK(c, c->allocate_output(1, {static_cast<int64_t>(supported.size())}, &names));
    for (size_t i = 0; i < supported.size(); ++i) {
      names->flat<tensorflow::tstring>()(i) = supported[i]->name;
    }
  }
};

using tensorflow::DEVICE_CPU;
REGISTER_KERNEL_BUILDER(Name("TfNlmSoftmaxCrossEntropy").Device(DEVICE_CPU),
                        SoftmaxCrossEntropyOp<CpuDevice>);
REGISTER_KERNEL_BUILDER(Name("TfNlmSoftmaxCrossEntropyGrad").Device(DEVICE_CPU),
                        SoftmaxCrossEntropyGradOp<CpuDevice>);
REGISTER_KERNEL_BUILDER(
    Name("TfNlmLinearCrossEntropy").Device(DEVICE_CPU).TypeConstraint<float>("T"),
    LinearCrossEntropyOp<CpuDevice>);
REGISTER_KERNEL_BUILDER(Name("TfNlmLstm").Device(DEVICE_CPU), LstmOp<CpuDevice>);
REGISTER_KERNEL_BUILDER(Name("TfNlmLstmGrad").Device(DEVICE_CPU), LstmGradOp<CpuDevice>);
REGISTER_KERNEL_BUILDER(Name("TfNlmAffine").Device(DEVICE_CPU), DenseOp<CpuDevice>);
REGISTER_KERNEL_BUILDER(Name("TfNlmLayerNorm").Device(DEVICE_CPU), LayerNormOp<CpuDevice>);
REGISTER_KERNEL_BUILDER(Name("TfNlmAttention").Device(DEVICE_CPU), AttentionOp<CpuDevice, false>);
REGISTER_KERNEL_BUILDER(Name("TfNlmAttentionGrad").Device(DEVICE_CPU),
                        AttentionOp<CpuDevice, true>);
REGISTER_KERNEL_BUILDER(Name("TfNlmWord2vec").Device(DEVICE_CPU), Word2vecOp<CpuDevice>);
REGISTER_KERNEL_BUILDER(Name("TfNlmGlove").Device(DEVICE_CPU), GloveOp<CpuDevice>);
REGISTER_KERNEL_BUILDER(Name("TfNlmInstructionSets").Device(DEVICE_CPU), InstructionSetsOp);

}  // namespace
}  // namespace tf_nlm
