// Device-independent parameters of the word2vec and GloVe training kernels. Both update the
// embeddings in place from several threads without locks (Recht et al. 2011, "Hogwild!").
#ifndef TF_NLM_WORD_VECTORS_H_
#define TF_NLM_WORD_VECTORS_H_

#include <cstdint>

namespace tf_nlm {

// `embedding_dim` is a multiple of this, so that rows fill whole cache lines and SIMD registers.
// Padding columns that are zero in both embedding matrices stay zero.
constexpr int kDimAlignment = 16;
constexpr int kMaxContextSize = 128, kMaxTargetCount = 128;

// Each token is an example: the context words in its window predict its binary targets.
struct Word2vecParams {
  int64_t example_count, embedding_dim;
  int targets_per_example;
  bool is_cbow;             // CBOW averages the context; skip-gram predicts from each context word.
  const int32_t* word_ids;  // [example_count]: rows of `input_embeddings`
  // [example_count] each. The window word_ids[start:end] includes the example's own token.
  const int32_t* window_starts;
  const int32_t* window_ends;
  // [example_count, targets_per_example]: 2 * output row + label, or negative for padding.
  const int32_t* binary_targets;
  const float* learning_rates;  // [example_count]
  float* input_embeddings;      // [vocab_size, embedding_dim]
  float* output_embeddings;     // [output_count, embedding_dim]
};

// Fits the dot product of each co-occurrence's two embeddings, plus their biases, to its target.
struct GloveParams {
  int64_t example_count, embedding_dim;
  float learning_rate;
  const int32_t* cooccurrences;  // [example_count, 2]: two distinct rows of `embeddings`
  const float* targets;          // [example_count]
  const float* weights;          // [example_count]
  float* embeddings;             // [row_count, embedding_dim]
  float* bias_and_accumulator;   // [row_count, 2]: bias and AdaGrad accumulator
  float* losses;                 // [example_count]: weight * error^2 before the update
};

}  // namespace tf_nlm

#endif  // TF_NLM_WORD_VECTORS_H_
