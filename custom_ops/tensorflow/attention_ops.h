// The attention ops. The backward op takes the forward op's inputs followed by `grad_outputs`.
#ifndef TF_NLM_TENSORFLOW_ATTENTION_OPS_H_
#define TF_NLM_TENSORFLOW_ATTENTION_OPS_H_

#include "custom_ops/attention.h"
#include "custom_ops/tensorflow/op_kernels.h"

namespace tf_nlm {

template <typename Device, bool kIsBackward>
class AttentionOp : public StatusOp {
 public:
  explicit AttentionOp(OpKernelConstruction* c) : StatusOp(c) {
    OP_REQUIRES_OK(c, c->GetAttr("is_causal", &is_causal_));
    OP_REQUIRES_OK(c, c->GetAttr("dropout", &dropout_rate_));
    OP_REQUIRES(
        c, 0 <= dropout_rate_ && dropout_rate_ < 1,
        absl::InvalidArgumentError(absl::StrCat("dropout must be in [0, 1), not ", dropout_rate_)));
  }

  absl::Status Run(OpKernelContext* c) override {
    const Tensor &queries = c->input(0), &keys = c->input(1), &values = c->input(2);
    if (queries.dims() != 3 || keys.dims() != 4) {
      return absl::InvalidArgumentError(absl::StrCat(
          "queries and keys must have ranks 3 and 4, not ", queries.dims(), " and ", keys.dims()));
    }
    const int64_t batch_size = keys.dim_size(0), head_count = keys.dim_size(1),
                  key_length = keys.dim_size(2);
    const int64_t query_length = queries.dim_size(1), head_dim = keys.dim_size(3);
    TF_RETURN_IF_ERROR(
        CheckShape("queries", queries, {batch_size, query_length, head_count * head_dim}));
    TF_RETURN_IF_ERROR(CheckShape("values", values, keys.shape()));
    TF_RETURN_IF_ERROR(CheckShape("key_bias", c->input(3), {batch_size, key_length}));
    TF_RETURN_IF_ERROR(CheckShape("seed", c->input(4), {}));
    const int64_t min_key_length = is_causal_ ? query_length : std::min<int64_t>(query_length, 1);
    if (head_dim == 0 || key_length < min_key_length) {
      return absl::InvalidArgumentError(
          absl::StrCat("each query must have a key to see: expected key_length >= ", min_key_length,
                       " and head_dim > 0, not keys of shape ", keys.shape().DebugString()));
    }
    AttentionParams params{};
    params.batch_size = batch_size;
    params.head_count = head_count;
    params.query_length = query_length;
    params.key_length = key_length;
    params.head_dim = head_dim;
    params.queries = GetData<float>(queries);
    params.keys = GetData<float>(keys);
    params.values = GetData<float>(values);
    params.key_bias = GetData<float>(c->input(3));
    params.is_causal = is_causal_;
    params.dropout_rate = dropout_rate_;
    params.seed = *GetData<uint32_t>(c->input(4));
    Device device(c);
    if (!kIsBackward) {
      return device.AttentionForward(params, device.AllocateOutput(0, queries.shape()));
    }
    TF_RETURN_IF_ERROR(CheckShape("grad_outputs", c->input(5), queries.shape()));
    AttentionBackwardBuffers buffers{};
    buffers.grad_outputs = GetData<float>(c->input(5));
    buffers.grad_queries = device.AllocateOutput(0, queries.shape());
    buffers.grad_keys = device.AllocateOutput(1, keys.shape());
    buffers.grad_values = device.AllocateOutput(2, keys.shape());
    return device.AttentionBackward(params, buffers);
  }

 private:
  bool is_causal_;
  float dropout_rate_;
};

}  // namespace tf_nlm

#endif  // TF_NLM_TENSORFLOW_ATTENTION_OPS_H_
