// Compiled once per instruction set. TF_NLM_MICROKERNEL_TABLE names the table and TF_NLM_ISA_NAME
// the instruction set. microkernels/ must not instantiate standard library templates: see simd.h.
#include "custom_ops/cpu/microkernel_table.h"

#include "custom_ops/cpu/microkernels/attention.h"
#include "custom_ops/cpu/microkernels/dense.h"
#include "custom_ops/cpu/microkernels/linear_cross_entropy.h"
#include "custom_ops/cpu/microkernels/lstm.h"
#include "custom_ops/cpu/microkernels/softmax_cross_entropy.h"
#include "custom_ops/cpu/microkernels/word_vectors.h"

namespace tf_nlm::cpu {
namespace {

constexpr MicroKernelTable CreateMicroKernelTable() {
  MicroKernelTable table{};
  table.name = TF_NLM_ISA_NAME;
  table.panel_width = kPanelWidth;
  table.log_sum_exp_row = LogSumExpRow;
  table.scale_row = ScaleRow;
  table.convert_to_float32 = ConvertToFloat32;
  table.convert_from_float32 = ConvertFromFloat32;
  table.axpy = Axpy;
  table.compute_logits = ComputeLogits;
  table.exponentiate_panel = ExponentiatePanel;
  table.scale_panel = ScalePanel;
  table.sample_panel = SamplePanel;
  table.accumulate_grad_hidden = AccumulateGradHidden;
  table.accumulate_grad_embeddings = AccumulateGradEmbeddings;
  table.accumulate_grad_bias = AccumulateGradBias;
  table.gemm_panel = GemmPanel;
  table.lstm_step = LstmStep;
  table.lstm_step_backward = LstmStepBackward;
  table.gemm_block = GemmBlock;
  table.gemm_split_k = GemmSplitK;
  table.gemm_small_m_transposed = GemmSmallMTransposed;
  table.apply_bias_activation = ApplyBiasActivation;
  table.layer_norm_row = LayerNormRow;
  table.dropout_panel = DropoutPanel;
  table.softmax_backward_panel = SoftmaxBackwardPanel;
  table.train_word2vec = TrainWord2vec;
  table.train_glove = TrainGlove;
  return table;
}

}  // namespace

// constexpr, because a dynamic initializer could run instructions that the CPU does not support.
extern constexpr MicroKernelTable TF_NLM_MICROKERNEL_TABLE = CreateMicroKernelTable();

}  // namespace tf_nlm::cpu
