// The word2vec and GloVe training ops. They validate every index and update resource variables.
#ifndef TF_NLM_TENSORFLOW_WORD_VECTOR_OPS_H_
#define TF_NLM_TENSORFLOW_WORD_VECTOR_OPS_H_

#include <algorithm>

#include "custom_ops/tensorflow/op_kernels.h"
#include "custom_ops/word_vectors.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/tensor_util.h"

namespace tf_nlm {

// Sets `matrix` to a tensor that shares the buffer of the variable at `input`.
inline absl::Status GetMutableMatrix(OpKernelContext* c, int input, const char* name,
                                     Tensor* matrix) {
  TF_RETURN_IF_ERROR(CheckShape(name, c->input(input), {}));
  tensorflow::core::RefCountPtr<tensorflow::Var> variable;
  TF_RETURN_IF_ERROR(LookupResource(c, HandleFromInput(c, input), &variable));
  tensorflow::mutex_lock lock(*variable->mu());
  Tensor* values = variable->tensor();
  if (!variable->is_initialized || values->dtype() != tensorflow::DT_FLOAT) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " must be an initialized float32 variable"));
  }
  // Copy-on-write: tensors read from the variable earlier must keep their values.
  if (!values->RefCountIsOne()) *values = tensorflow::tensor::DeepCopy(*values);
  *matrix = *values;
  return CheckMatrix(name, *matrix);
}

inline absl::Status CheckEmbeddingDim(int64_t embedding_dim) {
  if (embedding_dim % kDimAlignment == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("embedding_dim must be a multiple of ", kDimAlignment, ", not ", embedding_dim));
}

inline absl::Status CheckIndexRange(const char* name, const Tensor& indices, int64_t min_value,
                                    int64_t limit) {
  const int32_t* begin = GetData<int32_t>(indices);
  const int32_t* end = begin + indices.NumElements();
  const int32_t* invalid =
      std::find_if(begin, end, [&](int32_t x) { return x < min_value || x >= limit; });
  if (invalid == end) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " holds ", *invalid, ", which is outside [", min_value, ", ", limit, ")"));
}

class WordVectorOp : public StatusOp {
 public:
  explicit WordVectorOp(OpKernelConstruction* c) : StatusOp(c) {
    OP_REQUIRES_OK(c, c->GetAttr("max_threads", &max_threads_));
  }

 protected:
  int max_threads_;
};

template <typename Device>
class Word2vecOp : public WordVectorOp {
 public:
  explicit Word2vecOp(OpKernelConstruction* c) : WordVectorOp(c) {
    OP_REQUIRES_OK(c, c->GetAttr("is_cbow", &is_cbow_));
  }

  absl::Status Run(OpKernelContext* c) override {
    Tensor input_embeddings, output_embeddings;
    TF_RETURN_IF_ERROR(GetMutableMatrix(c, 0, "inputs", &input_embeddings));
    TF_RETURN_IF_ERROR(GetMutableMatrix(c, 1, "outputs", &output_embeddings));
    const Tensor &word_ids = c->input(2), &window_starts = c->input(3), &window_ends = c->input(4);
    const Tensor &binary_targets = c->input(5), &learning_rates = c->input(6);
    const int64_t example_count = word_ids.NumElements(),
                  embedding_dim = input_embeddings.dim_size(1);
    TF_RETURN_IF_ERROR(CheckEmbeddingDim(embedding_dim));
    TF_RETURN_IF_ERROR(
        CheckShape("outputs", output_embeddings, {output_embeddings.dim_size(0), embedding_dim}));
    TF_RETURN_IF_ERROR(CheckShape("window_starts", window_starts, {example_count}));
    TF_RETURN_IF_ERROR(CheckShape("window_ends", window_ends, {example_count}));
    TF_RETURN_IF_ERROR(CheckShape("learning_rates", learning_rates, {example_count}));
    TF_RETURN_IF_ERROR(CheckMatrix("decisions", binary_targets));
    const int targets_per_example = std::min<int64_t>(binary_targets.dim_size(1), kMaxTargetCount);
    TF_RETURN_IF_ERROR(
        CheckShape("decisions", binary_targets, {example_count, targets_per_example}));
    TF_RETURN_IF_ERROR(CheckIndexRange("words", word_ids, 0, input_embeddings.dim_size(0)));
    TF_RETURN_IF_ERROR(
        CheckIndexRange("decisions", binary_targets, -1, 2 * output_embeddings.dim_size(0)));
    Word2vecParams params{};
    params.example_count = example_count;
    params.embedding_dim = embedding_dim;
    params.targets_per_example = targets_per_example;
    params.is_cbow = is_cbow_;
    params.word_ids = GetData<int32_t>(word_ids);
    params.window_starts = GetData<int32_t>(window_starts);
    params.window_ends = GetData<int32_t>(window_ends);
    params.binary_targets = GetData<int32_t>(binary_targets);
    params.learning_rates = GetData<float>(learning_rates);
    params.input_embeddings = GetData<float>(input_embeddings);
    params.output_embeddings = GetData<float>(output_embeddings);
    for (int64_t example = 0; example < example_count; ++example) {
      const int64_t start = params.window_starts[example], end = params.window_ends[example];
      if (start < 0 || start > example || end <= example || end > example_count ||
          end - start > kMaxContextSize + 1) {
        return absl::InvalidArgumentError(
            absl::StrCat("window ", example, " must be within [0, ", example_count,
                         ") and contain its center word and at most ", kMaxContextSize,
                         " context words, not [", start, ", ", end, ")"));
      }
    }
    return Device(c).TrainWord2vec(params, max_threads_);
  }

 private:
  bool is_cbow_;
};

template <typename Device>
class GloveOp : public WordVectorOp {
 public:
  using WordVectorOp::WordVectorOp;

  absl::Status Run(OpKernelContext* c) override {
    Tensor embeddings, bias_and_accumulator;
    TF_RETURN_IF_ERROR(GetMutableMatrix(c, 0, "embeddings", &embeddings));
    TF_RETURN_IF_ERROR(GetMutableMatrix(c, 1, "bias_and_accumulator", &bias_and_accumulator));
    const Tensor &cooccurrences = c->input(2), &targets = c->input(3), &weights = c->input(4);
    const int64_t example_count = targets.NumElements();
    TF_RETURN_IF_ERROR(CheckEmbeddingDim(embeddings.dim_size(1)));
    TF_RETURN_IF_ERROR(
        CheckShape("bias_and_accumulator", bias_and_accumulator, {embeddings.dim_size(0), 2}));
    TF_RETURN_IF_ERROR(CheckShape("cells", cooccurrences, {example_count, 2}));
    TF_RETURN_IF_ERROR(CheckShape("weights", weights, {example_count}));
    TF_RETURN_IF_ERROR(CheckShape("learning_rate", c->input(5), {}));
    TF_RETURN_IF_ERROR(CheckIndexRange("cells", cooccurrences, 0, embeddings.dim_size(0)));
    Device device(c);
    GloveParams params{};
    params.example_count = example_count;
    params.embedding_dim = embeddings.dim_size(1);
    params.learning_rate = *GetData<float>(c->input(5));
    params.cooccurrences = GetData<int32_t>(cooccurrences);
    params.targets = GetData<float>(targets);
    params.weights = GetData<float>(weights);
    params.embeddings = GetData<float>(embeddings);
    params.bias_and_accumulator = GetData<float>(bias_and_accumulator);
    params.losses = device.AllocateOutput(0, {example_count});
    return device.TrainGlove(params, max_threads_);
  }
};

}  // namespace tf_nlm

#endif  // TF_NLM_TENSORFLOW_WORD_VECTOR_OPS_H_
