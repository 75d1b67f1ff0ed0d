// Partitions the word2vec and GloVe examples across threads.
#include "custom_ops/cpu/kernels.h"

namespace tf_nlm::cpu {
namespace {

// Large enough that two threads rarely process one document and contend for its words' rows.
constexpr int64_t kChunkSize = 4096;

}  // namespace

void TrainWord2vec(const CpuContext& context, const Word2vecParams& params) {
  const int64_t workspace_size =
      kMaxContextSize * (params.embedding_dim + kMaxTargetCount) + kDimAlignment;
  float* workspace = context.allocate(context.thread_count * workspace_size);
  const double cost =
      1.0 * params.example_count * params.embedding_dim * params.targets_per_example;
  context.ParallelFor(CeilDiv(params.example_count, kChunkSize), cost,
                      [&](int64_t chunk, int worker) {
                        context.microkernels.train_word2vec(
                            params, Range::GetChunk(params.example_count, chunk, kChunkSize),
                            workspace + worker * workspace_size);
                      });
}

void TrainGlove(const CpuContext& context, const GloveParams& params) {
  const double cost = 1.0 * params.example_count * params.embedding_dim;
  context.ParallelFor(CeilDiv(params.example_count, kChunkSize), cost, [&](int64_t chunk, int) {
    context.microkernels.train_glove(params,
                                     Range::GetChunk(params.example_count, chunk, kChunkSize));
  });
}

}  // namespace tf_nlm::cpu
