// Op signatures and shape functions. The gradients are registered in tf_nlm/ops.
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tf_nlm {
namespace {

using tensorflow::shape_inference::DimensionHandle;
using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;

// Checks that `input` has rank 2 and returns its dimensions.
absl::Status GetMatrixDims(InferenceContext* c, int input, DimensionHandle* row_count,
                           DimensionHandle* column_count) {
  ShapeHandle shape;
  TF_RETURN_IF_ERROR(c->WithRank(c->input(input), 2, &shape));
  *row_count = c->Dim(shape, 0);
  *column_count = c->Dim(shape, 1);
  return absl::OkStatus();
}

absl::Status MergeVectorLength(InferenceContext* c, int input, DimensionHandle* length) {
  ShapeHandle shape;
  TF_RETURN_IF_ERROR(c->WithRank(c->input(input), 1, &shape));
  return c->Merge(c->Dim(shape, 0), *length, length);
}

#define TF_NLM_COMMON_ATTRIBUTES          \
  Attr("T: {float, bfloat16, half}")      \
      .Attr("ignore_class: int = -100")   \
      .Attr("label_smoothing: float = 0") \
      .Attr("z_loss: float = 0")

// `provisional_gradient` uses a provisional loss scale, which the Grad op corrects. It is empty
// unless `with_gradients` is set and the graph uses it.
REGISTER_OP("TfNlmSoftmaxCrossEntropy")
    .Input("labels: int64")
    .Input("logits: T")
    .Output("losses: float")
    .Output("provisional_gradient: T")
    .Attr("with_gradients: bool")
    .TF_NLM_COMMON_ATTRIBUTES.SetShapeFn([](InferenceContext* c) {
      DimensionHandle token_count, vocab_size;
      TF_RETURN_IF_ERROR(GetMatrixDims(c, 1, &token_count, &vocab_size));
      TF_RETURN_IF_ERROR(MergeVectorLength(c, 0, &token_count));
      bool with_gradients;
      TF_RETURN_IF_ERROR(c->GetAttr("with_gradients", &with_gradients));
      c->set_output(0, c->Vector(token_count));
      c->set_output(1, with_gradients ? c->Matrix(token_count, vocab_size) : c->Vector(0));
      return absl::OkStatus();
    });

REGISTER_OP("TfNlmSoftmaxCrossEntropyGrad")
    .Input("labels: int64")
    .Input("provisional_gradient: T")
    .Input("grad_losses: float")
    .Output("grad_logits: T")
    .TF_NLM_COMMON_ATTRIBUTES.SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->input(1));
      return absl::OkStatus();
    });

// `table` is the embedding matrix. The gradients are those of sum(weights * losses), and are
// sampled if `draws` holds uniform samples. Each is empty unless `with_gradients` is set and the
// graph uses it.
REGISTER_OP("TfNlmLinearCrossEntropy")
    .Input("labels: int64")
    .Input("hidden: T")
    .Input("table: T")
    .Input("bias: float")
    .Input("weights: float")
    .Input("draws: float")
    .Output("losses: float")
    .Output("grad_hidden: float")
    .Output("grad_embeddings: float")
    .Output("grad_bias: float")
    .Attr("with_gradients: bool")
    .TF_NLM_COMMON_ATTRIBUTES.SetShapeFn([](InferenceContext* c) {
      DimensionHandle token_count, vocab_size, hidden_size, embedding_dim;
      TF_RETURN_IF_ERROR(GetMatrixDims(c, 1, &token_count, &hidden_size));
      TF_RETURN_IF_ERROR(GetMatrixDims(c, 2, &vocab_size, &embedding_dim));
      TF_RETURN_IF_ERROR(c->Merge(hidden_size, embedding_dim, &hidden_size));
      TF_RETURN_IF_ERROR(MergeVectorLength(c, 0, &token_count));
      TF_RETURN_IF_ERROR(MergeVectorLength(c, 3, &vocab_size));
      TF_RETURN_IF_ERROR(MergeVectorLength(c, 4, &token_count));
      bool with_gradients;
      TF_RETURN_IF_ERROR(c->GetAttr("with_gradients", &with_gradients));
      c->set_output(0, c->Vector(token_count));
      c->set_output(1, with_gradients ? c->Matrix(token_count, hidden_size) : c->Vector(0));
      c->set_output(2, with_gradients ? c->Matrix(vocab_size, hidden_size) : c->Vector(0));
      c->set_output(3, with_gradients ? c->Vector(vocab_size) : c->Vector(0));
      return absl::OkStatus();
    });

#define TF_NLM_LSTM_INPUTS                  \
  Input("kernel: float")                    \
      .Input("initial_hidden_state: float") \
      .Input("initial_cell_state: float")   \
      .Input("mask: bool")

// `gates` and `cell_states` are saved for the Grad op.
REGISTER_OP("TfNlmLstm")
    .Input("projected_inputs: float")
    .TF_NLM_LSTM_INPUTS.Output("outputs: float")
    .Output("final_hidden_state: float")
    .Output("final_cell_state: float")
    .Output("gates: float")
    .Output("cell_states: float")
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle sequence_shape;
      TF_RETURN_IF_ERROR(c->ReplaceDim(c->input(0), 2, c->Dim(c->input(1), 0), &sequence_shape));
      const ShapeHandle shapes[] = {sequence_shape, c->input(2), c->input(3), c->input(0),
                                    sequence_shape};
      for (int i = 0; i < 5; ++i) c->set_output(i, shapes[i]);
      return absl::OkStatus();
    });

REGISTER_OP("TfNlmLstmGrad")
    .Input("gates: float")
    .TF_NLM_LSTM_INPUTS.Input("cell_states: float")
    .Input("grad_outputs: float")
    .Input("grad_final_hidden_state: float")
    .Input("grad_final_cell_state: float")
    .Output("grad_projected_inputs: float")
    .Output("grad_initial_hidden_state: float")
    .Output("grad_initial_cell_state: float")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->input(0));
      c->set_output(1, c->input(2));
      c->set_output(2, c->input(3));
      return absl::OkStatus();
    });

// The dense layer. An empty `bias` means no bias. `pre_activations` is saved for the gradient; it
// is empty if the activation is linear or the graph does not use it.
REGISTER_OP("TfNlmAffine")
    .Input("x: float")
    .Input("kernel: float")
    .Input("bias: float")
    .Output("outputs: float")
    .Output("pre_activations: float")
    .Attr("activation: {'linear', 'relu', 'tanh', 'gelu', 'gelu_tanh'}")
    .Attr("is_transposed: bool")
    .SetShapeFn([](InferenceContext* c) {
      std::string activation;
      bool is_transposed;
      TF_RETURN_IF_ERROR(c->GetAttr("activation", &activation));
      TF_RETURN_IF_ERROR(c->GetAttr("is_transposed", &is_transposed));
      DimensionHandle row_count, column_count;
      ShapeHandle shape;
      TF_RETURN_IF_ERROR(GetMatrixDims(c, 1, &row_count, &column_count));
      TF_RETURN_IF_ERROR(
          c->ReplaceDim(c->input(0), -1, is_transposed ? row_count : column_count, &shape));
      c->set_output(0, shape);
      c->set_output(1, activation == "linear" ? c->Vector(0) : shape);
      return absl::OkStatus();
    });

REGISTER_OP("TfNlmLayerNorm")
    .Input("x: float")
    .Input("gamma: float")
    .Input("beta: float")
    .Output("outputs: float")
    .Attr("epsilon: float")
    .SetShapeFn(tensorflow::shape_inference::UnchangedShape);

#define TF_NLM_ATTENTION_INPUTS \
  Input("queries: float")       \
      .Input("keys: float")     \
      .Input("values: float")   \
      .Input("key_bias: float") \
      .Input("seed: int32")     \
      .Attr("is_causal: bool")  \
      .Attr("dropout: float")

REGISTER_OP("TfNlmAttention")
    .TF_NLM_ATTENTION_INPUTS.Output("outputs: float")
    .SetShapeFn(tensorflow::shape_inference::UnchangedShape);

REGISTER_OP("TfNlmAttentionGrad")
    .TF_NLM_ATTENTION_INPUTS.Input("grad_outputs: float")
    .Output("grad_queries: float")
    .Output("grad_keys: float")
    .Output("grad_values: float")
    .SetShapeFn([](InferenceContext* c) {
      for (int i = 0; i < 3; ++i) c->set_output(i, c->input(i));
      return absl::OkStatus();
    });

// See word_vectors.h, where `inputs` and `outputs` are the embedding matrices, `decisions` is
// `binary_targets` and `cells` is `cooccurrences`. `max_threads` = 0 uses the whole thread pool.
REGISTER_OP("TfNlmWord2vec")
    .Input("inputs: resource")
    .Input("outputs: resource")
    .Input("words: int32")
    .Input("window_starts: int32")
    .Input("window_ends: int32")
    .Input("decisions: int32")
    .Input("learning_rates: float")
    .Attr("is_cbow: bool")
    .Attr("max_threads: int >= 0")
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

REGISTER_OP("TfNlmGlove")
    .Input("embeddings: resource")
    .Input("bias_and_accumulator: resource")
    .Input("cells: int32")
    .Input("targets: float")
    .Input("weights: float")
    .Input("learning_rate: float")
    .Output("losses: float")
    .Attr("max_threads: int >= 0")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->input(3));
      return absl::OkStatus();
    });

// Returns the selected instruction set and all that this CPU supports.
REGISTER_OP("TfNlmInstructionSets")
    .Output("selected: string")
    .Output("supported: string")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::UnknownShape);

}  // namespace
}  // namespace tf_nlm
