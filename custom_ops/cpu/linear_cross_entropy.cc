// Fused output projection and cross-entropy. Tokens are processed in chunks, in three phases:
//
//   ForwardBlock    computes an embedding block's logits z and stores exp(z - block max);
//   NormalizePanel  reduces the block maxima and sums to the loss and to a scale per block that
//                   converts the stored exponentials to probabilities, so exp runs only once;
//   BackwardShard   accumulates the gradients from all probabilities or from a sparse sample.
//
// The vocabulary, not the tokens, is partitioned across threads. No two threads write the same
// gradient row and the summation order is fixed, so results are deterministic per thread count.
#include <algorithm>
#include <cstring>

#include "custom_ops/cpu/kernels.h"

namespace tf_nlm::cpu {
namespace {

// Enough tokens to amortize streaming the embedding matrix and its gradient from memory.
constexpr int64_t kMaxChunkSize = 256;

// Returns the aligned size, at most about `max_size`, that splits `total` evenly into a multiple of
// `count_multiple` chunks.
int64_t GetBalancedSize(int64_t total, int64_t max_size, int64_t count_multiple,
                        int64_t alignment) {
  const int64_t chunk_count = RoundUp(CeilDiv(total, max_size), count_multiple);
  return RoundUp(CeilDiv(total, chunk_count), alignment);
}

void FillZeros(float* values, int64_t count) { std::memset(values, 0, count * sizeof(float)); }

class LinearCrossEntropyKernel {
 public:
  LinearCrossEntropyKernel(const CpuContext& context, const LinearCrossEntropyParams& params,
                           int64_t valid_token_count)
      : context_(context),
        microkernels_(context.microkernels),
        params_(params),
        options_(params.options),
        hidden_(static_cast<const float*>(params.hidden)),
        embeddings_(static_cast<const float*>(params.embeddings)),
        hidden_size_(params.hidden_size),
        panel_width_(microkernels_.panel_width),
        chunk_capacity_(GetBalancedSize(valid_token_count, kMaxChunkSize, 1, panel_width_)),
        block_rows_(
            GetBalancedSize(params.vocab_size, GetMaxBlockRows(), context.thread_count, kTileRows)),
        block_count_(CeilDiv(params.vocab_size, block_rows_)),
        shard_count_(std::min<int64_t>(context.thread_count, block_count_)),
        shard_buffer_size_(RoundUp(hidden_size_, kTileRows) * chunk_capacity_) {
    hidden_panels_ = context.allocate(chunk_capacity_ * hidden_size_);
    label_logits_ = context.allocate(chunk_capacity_);
    scales_ = context.allocate(block_count_ * chunk_capacity_);
    sums_ = context.allocate(block_count_ * chunk_capacity_);
    scratch_ = context.allocate(context.thread_count * block_rows_ * chunk_capacity_);
    if (options_.label_smoothing != 0) ComputeMeanEmbedding();
    if (!params.RequiresGradient()) return;
    exponentials_ = context.allocate(block_count_ * block_rows_ * chunk_capacity_);
    softmax_weights_ = context.allocate(chunk_capacity_);
    hidden_strips_ = context.allocate(RoundUp(hidden_size_, panel_width_) * chunk_capacity_);
    partial_grad_hidden_ = context.allocate(shard_count_ * shard_buffer_size_);
    if (params.uniform_samples) samples_.resize(context.thread_count * block_rows_ * panel_width_);
  }

  void Run() {
    int64_t next_token = 0;
    for (chunk_index_ = 0; LoadNextChunk(next_token); ++chunk_index_) {
      const double vector_count = 1.0 * panel_count_ * panel_width_ * params_.vocab_size / 16;
      context_.ParallelFor(panel_count_, 2.0 * chunk_size_ * hidden_size_,
                           [&](int64_t panel, int) { PackHidden(panel); });
      context_.ParallelFor(
          block_count_, vector_count * (hidden_size_ + 16),
          [&](int64_t block_index, int worker) { ForwardBlock(block_index, worker); });
      context_.ParallelFor(panel_count_, 10.0 * chunk_size_ * block_count_,
                           [&](int64_t panel, int) { NormalizePanel(panel); });
      if (!params_.RequiresGradient()) continue;
      context_.ParallelFor(shard_count_, vector_count * 2 * hidden_size_,
                           [&](int64_t shard, int worker) { BackwardShard(shard, worker); });
      if (!params_.grad_hidden) continue;
      context_.ParallelFor(panel_count_, 2.0 * chunk_size_ * hidden_size_ * shard_count_,
                           [&](int64_t panel, int) { ReduceGradHidden(panel); });
    }
    if (options_.label_smoothing != 0 && params_.RequiresGradient()) AccumulateUniformGradient();
  }

 private:
  int64_t GetMaxBlockRows() const {
    constexpr int64_t kL2CacheFloats = 64 * 1024;
    const int64_t row_count = kL2CacheFloats / params_.hidden_size / kTileRows * kTileRows;
    return std::clamp<int64_t>(row_count, kMaxBlockRows / 2, kMaxBlockRows);
  }

  EmbeddingBlock GetBlock(int64_t block_index) const {
    const int64_t start = block_index * block_rows_;
    const int row_count = std::min(block_rows_, params_.vocab_size - start);
    return {row_count, hidden_size_, embeddings_ + start * hidden_size_, params_.bias + start};
  }

  // Returns the row of the slot's label in the block, or -1 if it is in another block.
  int FindLabelRow(int64_t slot, int64_t block_index) const {
    const int64_t row = labels_[slot] - block_index * block_rows_;
    return 0 <= row && row < block_rows_ ? row : -1;
  }

  float* GetExponentials(int64_t block_index, int64_t panel) const {
    return exponentials_ + (block_index * chunk_capacity_ + panel * panel_width_) * block_rows_;
  }

  int GetLaneCount(int64_t panel) const {
    return std::min<int64_t>(panel_width_, chunk_size_ - panel * panel_width_);
  }

  // Skips ignored tokens, so padding costs no arithmetic. Returns false after the last chunk.
  bool LoadNextChunk(int64_t& next_token) {
    for (chunk_size_ = 0; next_token < params_.token_count && chunk_size_ < chunk_capacity_;
         ++next_token) {
      if (params_.labels[next_token] == options_.ignore_class) continue;
      labels_[chunk_size_] = params_.labels[next_token];
      token_indices_[chunk_size_++] = next_token;
    }
    panel_count_ = CeilDiv(chunk_size_, panel_width_);
    return chunk_size_ > 0;
  }

  // Packs a panel's hidden states into the layouts of the GEMM micro-kernels.
  void PackHidden(int64_t panel) {
    const bool needs_strips = params_.grad_embeddings && !params_.uniform_samples;
    float* packed = hidden_panels_ + panel * panel_width_ * hidden_size_;
    for (int lane = 0; lane < panel_width_; ++lane) {
      const int64_t slot = panel * panel_width_ + lane;
      // Padding lanes repeat the last token and get weight 0.
      const float* hidden =
          hidden_ + token_indices_[std::min(slot, chunk_size_ - 1)] * hidden_size_;
      for (int64_t i = 0; i < hidden_size_; ++i) packed[i * panel_width_ + lane] = hidden[i];
      if (!needs_strips) continue;
      for (int64_t i = 0; i < hidden_size_; i += panel_width_) {
        float* strip = hidden_strips_ + (i * panel_count_ + slot) * panel_width_;
        const int64_t count = std::min<int64_t>(panel_width_, hidden_size_ - i);
        std::copy_n(hidden + i, count, strip);
        FillZeros(strip + count, panel_width_ - count);
      }
    }
  }

  void ForwardBlock(int64_t block_index, int worker) {
    const EmbeddingBlock block = GetBlock(block_index);
    float* logits = scratch_ + worker * block_rows_ * chunk_capacity_;
    for (int64_t panel = 0; panel < panel_count_; ++panel) {
      const int64_t slot = panel * panel_width_, offset = block_index * chunk_capacity_ + slot;
      microkernels_.compute_logits(block, hidden_panels_ + slot * hidden_size_, logits);
      for (int lane = 0; lane < GetLaneCount(panel); ++lane) {
        const int row = FindLabelRow(slot + lane, block_index);
        if (row >= 0) label_logits_[slot + lane] = logits[row * panel_width_ + lane];
      }
      float* out = exponentials_ ? GetExponentials(block_index, panel) : logits;
      microkernels_.exponentiate_panel(logits, block.row_count, out, scales_ + offset,
                                       sums_ + offset);
    }
  }

  // Replaces the block maxima with scales and, when sampling, the block sums with start offsets.
  void NormalizePanel(int64_t panel) {
    for (int64_t slot = panel * panel_width_; slot < panel * panel_width_ + GetLaneCount(panel);
         ++slot) {
      const int64_t token = token_indices_[slot], end = block_count_ * chunk_capacity_;
      float max = scales_[slot];
      for (int64_t offset = slot; offset < end; offset += chunk_capacity_) {
        max = std::max(max, scales_[offset]);
      }
      double sum = 0;
      for (int64_t offset = slot; offset < end; offset += chunk_capacity_) {
        scales_[offset] = std::exp(scales_[offset] - max);
        sum += double{scales_[offset]} * sums_[offset];
      }
      const LogSumExp lse = {max, static_cast<float>(std::log(sum))};
      params_.losses[token] =
          options_.ComputeLoss(lse, label_logits_[slot], ComputeMeanLogit(token));
      if (!params_.RequiresGradient()) continue;

      softmax_weights_[slot] = params_.loss_weights[token] * options_.GetSoftmaxCoefficient(lse);
      const double inverse_sum = 1 / sum;
      // The cumulative probability, in units of kSamplingThreshold.
      double position = params_.uniform_samples ? params_.uniform_samples[token] : 0;
      for (int64_t offset = slot; offset < end; offset += chunk_capacity_) {
        scales_[offset] *= inverse_sum;
        if (!params_.uniform_samples) continue;
        const double mass = double{scales_[offset]} * sums_[offset];
        sums_[offset] = (position - std::floor(position)) * kSamplingThreshold;
        position += mass / kSamplingThreshold;
      }
    }
  }

  void BackwardShard(int64_t shard, int worker) {
    float* grad_hidden = partial_grad_hidden_ + shard * shard_buffer_size_;
    if (params_.grad_hidden) FillZeros(grad_hidden, shard_buffer_size_);
    const int64_t block_start = shard * block_count_ / shard_count_;
    const int64_t block_end = (shard + 1) * block_count_ / shard_count_;
    for (int64_t block_index = block_start; block_index < block_end; ++block_index) {
      // Zeroed here so that the rows are still in cache for the first accumulation.
      if (chunk_index_ == 0) {
        const int64_t start = block_index * block_rows_;
        const int64_t row_count = GetBlock(block_index).row_count;
        if (params_.grad_embeddings) {
          FillZeros(params_.grad_embeddings + start * hidden_size_, row_count * hidden_size_);
        }
        if (params_.grad_bias) FillZeros(params_.grad_bias + start, row_count);
      }
      if (params_.uniform_samples) {
        AccumulateSampledGradient(block_index, worker, grad_hidden);
      } else {
        AccumulateExactGradient(block_index, worker, grad_hidden);
      }
    }
  }

  float GetLabelGradient(int64_t slot) const {
    return -params_.loss_weights[token_indices_[slot]] * options_.GetLabelCoefficient();
  }

  // `grad_hidden` is [hidden_size, slots].
  void AccumulateExactGradient(int64_t block_index, int worker, float* grad_hidden) {
    const EmbeddingBlock block = GetBlock(block_index);
    float* grad_logits = scratch_ + worker * block_rows_ * chunk_capacity_;
    for (int64_t panel = 0; panel < panel_count_; ++panel) {
      const int64_t slot = panel * panel_width_;
      float scales[kMaxPanelWidth] = {};
      for (int lane = 0; lane < GetLaneCount(panel); ++lane) {
        scales[lane] =
            scales_[block_index * chunk_capacity_ + slot + lane] * softmax_weights_[slot + lane];
      }
      float* out = grad_logits + slot * block.row_count;
      microkernels_.scale_panel(GetExponentials(block_index, panel), block.row_count, scales, out);
      for (int lane = 0; lane < GetLaneCount(panel); ++lane) {
        const int row = FindLabelRow(slot + lane, block_index);
        if (row >= 0) out[row * panel_width_ + lane] += GetLabelGradient(slot + lane);
      }
    }
    const int64_t start = block_index * block_rows_;
    if (float* out = params_.grad_bias) {
      microkernels_.accumulate_grad_bias(block.row_count, grad_logits, panel_count_, out + start);
    }
    if (params_.grad_hidden) {
      microkernels_.accumulate_grad_hidden(block, grad_logits, panel_count_, grad_hidden);
    }
    if (float* out = params_.grad_embeddings) {
      microkernels_.accumulate_grad_embeddings(block, grad_logits, chunk_size_, hidden_strips_,
                                               out + start * hidden_size_);
    }
  }

  // `grad_hidden` is [slots, hidden_size].
  void AccumulateSampledGradient(int64_t block_index, int worker, float* grad_hidden) {
    const auto accumulate = [&](int row, int64_t slot, float grad_logit) {
      const int64_t class_id = block_index * block_rows_ + row;
      if (float* out = params_.grad_bias) out[class_id] += grad_logit;
      if (params_.grad_hidden) {
        microkernels_.axpy(embeddings_ + class_id * hidden_size_, hidden_size_, grad_logit,
                           grad_hidden + slot * hidden_size_);
      }
      if (float* out = params_.grad_embeddings) {
        microkernels_.axpy(hidden_ + token_indices_[slot] * hidden_size_, hidden_size_, grad_logit,
                           out + class_id * hidden_size_);
      }
    };
    SoftmaxSample* samples = samples_.data() + worker * block_rows_ * panel_width_;
    for (int64_t panel = 0; panel < panel_count_; ++panel) {
      const int64_t slot = panel * panel_width_, offset = block_index * chunk_capacity_ + slot;
      float scales[kMaxPanelWidth] = {}, offsets[kMaxPanelWidth] = {};
      std::copy_n(scales_ + offset, GetLaneCount(panel), scales);
      std::copy_n(sums_ + offset, GetLaneCount(panel), offsets);
      const int sample_count =
          microkernels_.sample_panel(GetExponentials(block_index, panel),
                                     GetBlock(block_index).row_count, scales, offsets, samples);
      for (const SoftmaxSample* sample = samples; sample < samples + sample_count; ++sample) {
        const int64_t token_slot = slot + sample->lane;
        accumulate(sample->row, token_slot, sample->probability * softmax_weights_[token_slot]);
      }
      for (int64_t token_slot = slot; token_slot < slot + GetLaneCount(panel); ++token_slot) {
        // A NaN row yields no samples, so 0 * NaN propagates the NaN through the label's term.
        const int row = FindLabelRow(token_slot, block_index);
        if (row >= 0) {
          accumulate(row, token_slot,
                     GetLabelGradient(token_slot) + 0 * softmax_weights_[token_slot]);
        }
      }
    }
  }

  void ReduceGradHidden(int64_t panel) {
    const int64_t slot_stride = params_.uniform_samples ? hidden_size_ : 1;
    const int64_t column_stride = params_.uniform_samples ? 1 : panel_count_ * panel_width_;
    // Blocked over columns so that the transposed read stays in cache.
    for (int64_t start = 0; start < hidden_size_; start += 16) {
      const int64_t end = std::min(hidden_size_, start + 16);
      for (int64_t shard = 0; shard < shard_count_; ++shard) {
        for (int64_t slot = panel * panel_width_; slot < panel * panel_width_ + GetLaneCount(panel);
             ++slot) {
          const float* src = partial_grad_hidden_ + shard * shard_buffer_size_ + slot * slot_stride;
          float* out = params_.grad_hidden + token_indices_[slot] * hidden_size_;
          for (int64_t i = start; i < end; ++i) {
            out[i] = (shard > 0 ? out[i] : 0) + src[i * column_stride];
          }
        }
      }
    }
  }

  // The mean logit is the logit of the mean embedding, which keeps label smoothing out of the inner
  // loops.
  void ComputeMeanEmbedding() {
    std::vector<double> sum(hidden_size_);
    for (int64_t class_id = 0; class_id < params_.vocab_size; ++class_id) {
      for (int64_t i = 0; i < hidden_size_; ++i) sum[i] += embeddings_[class_id * hidden_size_ + i];
      mean_bias_ += double{params_.bias[class_id]} / params_.vocab_size;
    }
    for (const double column_sum : sum) mean_embedding_.push_back(column_sum / params_.vocab_size);
  }

  float ComputeMeanLogit(int64_t token) const {
    double mean = mean_bias_;
    for (size_t i = 0; i < mean_embedding_.size(); ++i) {
      mean += mean_embedding_[i] * hidden_[token * hidden_size_ + i];
    }
    return mean;
  }

  void AccumulateUniformGradient() {
    std::vector<double> hidden_sum(hidden_size_);
    double weight_sum = 0;
    for (int64_t token = 0; token < params_.token_count; ++token) {
      if (params_.labels[token] == options_.ignore_class) continue;
      const float weight = params_.loss_weights[token];
      weight_sum += weight;
      for (int64_t i = 0; i < hidden_size_; ++i) {
        hidden_sum[i] += weight * hidden_[token * hidden_size_ + i];
      }
      if (float* out = params_.grad_hidden) {
        microkernels_.axpy(mean_embedding_.data(), hidden_size_, -weight * options_.label_smoothing,
                           out + token * hidden_size_);
      }
    }
    const std::vector<float> hidden_sum_f32(hidden_sum.begin(), hidden_sum.end());
    const float uniform_gradient = -options_.GetUniformCoefficient(params_.vocab_size);
    for (int64_t class_id = 0; class_id < params_.vocab_size; ++class_id) {
      if (float* out = params_.grad_bias) out[class_id] += uniform_gradient * weight_sum;
      if (float* out = params_.grad_embeddings) {
        microkernels_.axpy(hidden_sum_f32.data(), hidden_size_, uniform_gradient,
                           out + class_id * hidden_size_);
      }
    }
  }

  const CpuContext& context_;
  const MicroKernelTable& microkernels_;
  const LinearCrossEntropyParams& params_;
  const CrossEntropyOptions options_;
  const float* const hidden_;
  const float* const embeddings_;
  const int64_t hidden_size_;
  const int panel_width_;
  const int64_t chunk_capacity_;  // Token slots per chunk.
  const int64_t block_rows_;
  const int64_t block_count_;
  const int64_t shard_count_;  // Ranges of blocks, each with its own partial `grad_hidden`.
  const int64_t shard_buffer_size_;

  // The current chunk. A slot is a token's index in it.
  int64_t token_indices_[kMaxChunkSize];
  int64_t labels_[kMaxChunkSize];
  int64_t chunk_size_ = 0;
  int64_t panel_count_ = 0;
  int64_t chunk_index_ = 0;

  float* hidden_panels_;                  // [panels, hidden_size, panel_width]
  float* label_logits_;                   // [slots]
  float* scales_;                         // [blocks, slots]
  float* sums_;                           // [blocks, slots]
  float* scratch_;                        // [threads, block_rows * slots]
  float* exponentials_ = nullptr;         // [blocks, panels, block_rows, panel_width]
  float* softmax_weights_ = nullptr;      // [slots]
  float* hidden_strips_ = nullptr;        // [hidden_size / panel_width, slots, panel_width]
  float* partial_grad_hidden_ = nullptr;  // [shards, hidden_size * slots]
  std::vector<SoftmaxSample> samples_;    // [threads, block_rows * panel_width]
  std::vector<float> mean_embedding_;
  double mean_bias_ = 0;
};

}  // namespace

void LinearCrossEntropy(const CpuContext& context, const LinearCrossEntropyParams& params) {
  int64_t valid_token_count = params.token_count;
  for (int64_t token = 0; token < params.token_count; ++token) {
    if (params.labels[token] != params.options.ignore_class) continue;
    --valid_token_count;
    params.losses[token] = 0;
    if (float* out = params.grad_hidden) {
      FillZeros(out + token * params.hidden_size, params.hidden_size);
    }
  }
  if (valid_token_count > 0) {
    return LinearCrossEntropyKernel(context, params, valid_token_count).Run();
  }
  if (params.grad_embeddings) {
    FillZeros(params.grad_embeddings, params.vocab_size * params.hidden_size);
  }
  if (params.grad_bias) FillZeros(params.grad_bias, params.vocab_size);
}

}  // namespace tf_nlm::cpu
