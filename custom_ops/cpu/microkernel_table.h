// The SIMD micro-kernels. microkernel_table.cc is compiled once per instruction set, and the
// kernels call the selected build through a table of function pointers.
#ifndef TF_NLM_CPU_MICROKERNEL_TABLE_H_
#define TF_NLM_CPU_MICROKERNEL_TABLE_H_

#include <cstdint>

#include "custom_ops/cross_entropy.h"
#include "custom_ops/dense.h"
#include "custom_ops/word_vectors.h"

namespace tf_nlm::cpu {

// GEMM accumulates tiles of kTileRows x panel_width in registers.
constexpr int kTileRows = 6;
constexpr int kMaxBlockRows = 192;
constexpr int kMaxPanelWidth = 32;

// Consecutive rows of the embedding matrix, sized to fit in the L2 cache.
struct EmbeddingBlock {
  int row_count;
  int64_t hidden_size;
  const float* embeddings;  // [row_count, hidden_size]
  const float* bias;        // [row_count]
};

// A nonzero entry of the sampled softmax, indexed by block row and panel lane.
struct SoftmaxSample {
  int row;
  int lane;
  float probability;
};

// At most panel_width LSTM units of one sequence at one time step.
struct LstmSlice {
  int unit_count;
  int64_t gate_stride;
  const float* gates_in;
  float* gates_out;  // May alias `gates_in`.
  const float* previous_cell_state;
};

constexpr int kMaxSmallM = 48;  // Dense layers with at most this many rows do not pack the weights.
constexpr int kBlockColumns = 64;

struct Range {
  int64_t start, count;

  // Returns chunk `index` of [0, total). The last chunk may be shorter than `chunk_size`.
  static Range GetChunk(int64_t total, int64_t index, int64_t chunk_size) {
    const int64_t remaining = total - index * chunk_size;
    return {index * chunk_size, remaining < chunk_size ? remaining : chunk_size};
  }
};

struct DropoutParams {
  float rate;
  uint32_t seed, stream;
};

// A panel holds panel_width tokens, one per SIMD lane. In this layout the softmax needs no
// horizontal reductions, and the embedding matrix needs no packing.
struct MicroKernelTable {
  const char* name;
  int panel_width;

  // Row operations.
  // Also writes exp(logits - max) to `exponentials`, which may alias `logits`, and the sum of the
  // logits to `sum`. A null output is skipped.
  LogSumExp (*log_sum_exp_row)(const float* logits, int64_t count, float* exponentials, float* sum);
  // out = scale * in - shift. `out` may alias `in`.
  void (*scale_row)(const float* in, int64_t count, float scale, float shift, float* out);
  void (*convert_to_float32)(DataType dtype, const void* src, int64_t count, float* dst);
  void (*convert_from_float32)(DataType dtype, const float* src, int64_t count, void* dst);
  // dst += scale * src
  void (*axpy)(const float* src, int64_t count, float scale, float* dst);

  // logits[row_count, panel_width] = embeddings hidden[hidden_size, panel_width] + bias
  void (*compute_logits)(const EmbeddingBlock& block, const float* hidden, float* logits);
  // out[row_count, panel_width] = exp(logits - max). `max` and `sum` are per lane.
  void (*exponentiate_panel)(const float* logits, int row_count, float* out, float* max,
                             float* sum);
  // out[row_count, panel_width] = in * scales, with one scale per lane.
  void (*scale_panel)(const float* in, int row_count, const float* scales, float* out);
  // Systematic sampling of the probabilities in[row_count, panel_width] * scales: selects the rows
  // where a lane's cumulative sum, starting at its offset, crosses a multiple of
  // kSamplingThreshold. Returns the sample count.
  int (*sample_panel)(const float* in, int row_count, const float* scales, const float* offsets,
                      SoftmaxSample* samples);

  // Cross-entropy backward. `grad_logits` is [panel_count, row_count, panel_width].
  // out[RoundUp(hidden_size, kTileRows), panel_count, panel_width] += embeddings^T grad_logits
  void (*accumulate_grad_hidden)(const EmbeddingBlock& block, const float* grad_logits,
                                 int panel_count, float* out);
  // out[row_count, hidden_size] += grad_logits hidden, where `hidden` is packed as
  // [CeilDiv(hidden_size, panel_width), RoundUp(token_count, panel_width), panel_width].
  void (*accumulate_grad_embeddings)(const EmbeddingBlock& block, const float* grad_logits,
                                     int token_count, const float* hidden, float* out);
  // out[row_count] += grad_logits summed over tokens.
  void (*accumulate_grad_bias)(int row_count, const float* grad_logits, int panel_count,
                               float* out);

  // out[m, panel_width] = a[m, k] b[k, panel_width]
  void (*gemm_panel)(const float* a, int64_t m_stride, int64_t k_stride, int m, int64_t k,
                     const float* b, float* out);

  // LSTM cell, with one unit per lane.
  // Computes the activated gates and the new state from the input and recurrent projections.
  void (*lstm_step)(const LstmSlice& slice, const float* recurrent_projection,
                    int64_t projection_stride, float* cell_state, float* hidden_state);
  // Computes the gradient of the gates' pre-activations, and replaces `grad_cell_state` with that
  // of the previous time step.
  void (*lstm_step_backward)(const LstmSlice& slice, const float* cell_state,
                             const float* grad_hidden_state, float* grad_cell_state);

  // Dense layer. `accumulators` is [column panels, rows, panel_width] and excludes the bias.
  // Computes a block of at most kMaxBlockRows x kBlockColumns.
  void (*gemm_block)(const DenseParams& params, Range m_range, Range n_range, float* accumulators);
  // For m <= kMaxSmallM: adds the partial product over `k_range`.
  void (*gemm_split_k)(const DenseParams& params, Range k_range, float* accumulators);
  // For m <= kMaxSmallM and transposed weights.
  void (*gemm_small_m_transposed)(const DenseParams& params, Range n_range, float* accumulators);
  // The GEMM epilogue: writes `params.outputs` and `params.pre_activations`.
  void (*apply_bias_activation)(const DenseParams& params, Range m_range, Range n_range,
                                const float* accumulators);

  void (*layer_norm_row)(const LayerNormParams& params, int64_t row);

  // Inverted dropout on values[row_count, panel_width]. Equal `dropout` gives an equal mask.
  void (*dropout_panel)(const DropoutParams& dropout, int row_count, float* values);
  // Backpropagates `gradient` in place through softmax[row_count, panel_width], taken over rows.
  void (*softmax_backward_panel)(const float* softmax, int row_count, float* gradient);

  // One update per example, in order.
  void (*train_word2vec)(const Word2vecParams& params, Range examples, float* workspace);
  void (*train_glove)(const GloveParams& params, Range examples);
};

extern const MicroKernelTable kBaseline;
#ifdef __x86_64__
extern const MicroKernelTable kAvx2;
extern const MicroKernelTable kAvx512;
#endif

}  // namespace tf_nlm::cpu

#endif  // TF_NLM_CPU_MICROKERNEL_TABLE_H_
