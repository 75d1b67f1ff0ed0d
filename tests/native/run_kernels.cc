// Runs the kernels without TensorFlow, for sanitizers, other architectures and the CUDA emulation.
//
//   run_kernels DIRECTORY TOKEN_COUNT HIDDEN_SIZE VOCAB_SIZE DTYPE LABEL_SMOOTHING Z_LOSS THREADS
//
// Inputs and outputs are raw files in DIRECTORY. Buffers have their exact size and are initialized
// to NaN, to expose out-of-bounds and missing writes. The files `mask`, `attention` and `words`
// enable the LSTM, attention and word vector kernels. In float32, the dense layer also runs on
// `hidden` and `table`, and layer normalization on `logits`.
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#ifdef TF_NLM_EMULATE_CUDA
#include "tests/native/emulated_cuda.h"
//
#include "custom_ops/cuda/kernels.cu"
#else
#include "custom_ops/cpu/kernels.h"
#endif

namespace {

std::vector<std::unique_ptr<void, void (*)(void*)>> allocations;
std::vector<std::tuple<std::string, void*, size_t>> output_files;

void* Allocate(size_t bytes) {
  void* buffer;
  if (posix_memalign(&buffer, 256, bytes)) std::abort();
  allocations.emplace_back(buffer, std::free);
  return std::memset(buffer, 0xff, bytes);
}

template <typename T = float>
const T* ReadInput(const std::string& name) {
  if (!std::filesystem::exists(name)) return nullptr;
  const size_t bytes = std::filesystem::file_size(name);
  void* buffer = Allocate(bytes);
  std::ifstream(name, std::ios::binary).read(static_cast<char*>(buffer), bytes);
  return static_cast<const T*>(buffer);
}

float* AllocateOutput(const std::string& name, size_t bytes) {
  void* buffer = Allocate(bytes);
  output_files.emplace_back(name, buffer, bytes);
  return static_cast<float*>(buffer);
}

#ifndef TF_NLM_EMULATE_CUDA
void RunLstm(const tf_nlm::cpu::CpuContext& context, const bool* mask, int64_t batch_size,
             int64_t hidden_size) {
  tf_nlm::LstmParams params{};
  params.batch_size = batch_size;
  params.sequence_length = std::filesystem::file_size("mask") / batch_size;
  params.hidden_size = hidden_size;
  params.kernel = ReadInput("kernel");
  params.initial_hidden_state = ReadInput("initial_hidden_state");
  params.initial_cell_state = ReadInput("initial_cell_state");
  params.mask = mask;
  const int64_t state_bytes = 4 * batch_size * hidden_size;
  const int64_t sequence_bytes = state_bytes * params.sequence_length;

  tf_nlm::LstmForwardBuffers forward{};
  forward.projected_inputs = ReadInput("projected");
  forward.outputs = AllocateOutput("outputs", sequence_bytes);
  forward.final_hidden_state = AllocateOutput("final_hidden_state", state_bytes);
  forward.final_cell_state = AllocateOutput("final_cell_state", state_bytes);
  // The backward pass overwrites the gates with their gradient.
  forward.gates = AllocateOutput("grad_projected", tf_nlm::kGateCount * sequence_bytes);
  forward.cell_states = static_cast<float*>(Allocate(sequence_bytes));
  tf_nlm::cpu::LstmForward(context, params, forward);

  tf_nlm::LstmBackwardBuffers backward{};
  backward.gates = forward.gates;
  backward.cell_states = forward.cell_states;
  backward.grad_outputs = ReadInput("grad_outputs");
  backward.grad_final_hidden_state = ReadInput("grad_final_hidden_state");
  backward.grad_final_cell_state = ReadInput("grad_final_cell_state");
  backward.grad_projected_inputs = forward.gates;
  backward.grad_initial_hidden_state = AllocateOutput("grad_initial_hidden_state", state_bytes);
  backward.grad_initial_cell_state = AllocateOutput("grad_initial_cell_state", state_bytes);
  tf_nlm::cpu::LstmBackward(context, params, backward);
}

// One array serves as the queries, keys, values and output gradient.
void RunAttention(const tf_nlm::cpu::CpuContext& context, int64_t length, int64_t hidden_size) {
  const float* x = ReadInput("attention");
  const int64_t bytes = 4 * length * hidden_size;
  tf_nlm::AttentionParams params{};
  params.batch_size = 1;
  params.head_count = 2;
  params.query_length = length;
  params.key_length = length;
  params.head_dim = hidden_size / params.head_count;
  params.queries = x;
  params.keys = x;
  params.values = x;
  params.key_bias = ReadInput("weights");
  params.is_causal = true;
  tf_nlm::cpu::AttentionForward(context, params, AllocateOutput("attended", bytes));

  tf_nlm::AttentionBackwardBuffers buffers{};
  buffers.grad_outputs = x;
  buffers.grad_queries = AllocateOutput("grad_queries", bytes);
  buffers.grad_keys = AllocateOutput("grad_keys", bytes);
  buffers.grad_values = AllocateOutput("grad_values", bytes);
  tf_nlm::cpu::AttentionBackward(context, params, buffers);
}

void RunDense(const tf_nlm::cpu::CpuContext& context, int64_t m, int64_t k, int64_t n) {
  const int64_t bytes = 4 * m * n;
  for (const bool is_transposed : {false, true}) {
    const std::string prefix = is_transposed ? "transposed_" : "";
    tf_nlm::DenseParams params{};
    params.m = m;
    params.n = n;
    params.k = k;
    params.x = ReadInput("hidden");
    params.kernel = ReadInput("table");
    params.bias = ReadInput("bias");
    params.is_transposed = is_transposed;
    params.activation = tf_nlm::Activation::kGelu;
    params.outputs = AllocateOutput(prefix + "activated", bytes);
    params.pre_activations = AllocateOutput(prefix + "sums", bytes);
    tf_nlm::cpu::Dense(context, params);
  }
  tf_nlm::LayerNormParams params{};
  params.row_count = m;
  params.hidden_size = n;
  params.x = ReadInput("logits");
  params.gamma = ReadInput("bias");
  params.beta = ReadInput("bias");
  params.epsilon = 1;
  params.outputs = AllocateOutput("normalized", bytes);
  tf_nlm::cpu::LayerNorm(context, params);
}

// Single-threaded, because the Hogwild updates race by design.
void RunWordVectors(tf_nlm::cpu::CpuContext context, int64_t embedding_dim) {
  const auto read_mutable_input = [](const std::string& name) {
    const size_t bytes = std::filesystem::file_size(name);
    float* buffer = AllocateOutput(name, bytes);
    std::memcpy(buffer, ReadInput(name), bytes);
    return buffer;
  };
  context.thread_count = 1;
  const int64_t example_count = std::filesystem::file_size("words") / 4;
  tf_nlm::Word2vecParams word2vec{};
  word2vec.example_count = example_count;
  word2vec.embedding_dim = embedding_dim;
  word2vec.targets_per_example = std::filesystem::file_size("decisions") / 4 / example_count;
  word2vec.word_ids = ReadInput<int32_t>("words");
  word2vec.window_starts = ReadInput<int32_t>("starts");
  word2vec.window_ends = ReadInput<int32_t>("stops");
  word2vec.binary_targets = ReadInput<int32_t>("decisions");
  word2vec.learning_rates = ReadInput("rates");
  word2vec.input_embeddings = read_mutable_input("inputs");
  word2vec.output_embeddings = read_mutable_input("output_embeddings");
  for (const bool is_cbow : {false, true}) {
    word2vec.is_cbow = is_cbow;
    tf_nlm::cpu::TrainWord2vec(context, word2vec);
  }

  tf_nlm::GloveParams glove{};
  glove.example_count = example_count;
  glove.embedding_dim = embedding_dim;
  glove.learning_rate = 0.1f;
  glove.cooccurrences = ReadInput<int32_t>("cells");
  glove.targets = ReadInput("targets");
  glove.weights = ReadInput("rates");
  glove.embeddings = word2vec.input_embeddings;
  glove.bias_and_accumulator = read_mutable_input("scalars");
  glove.losses = AllocateOutput("glove_losses", 4 * example_count);
  tf_nlm::cpu::TrainGlove(context, glove);
}
#endif

}  // namespace

int main(int, char** argv) {
  using namespace tf_nlm;
  std::filesystem::current_path(argv[1]);
  const int64_t token_count = std::atoi(argv[2]), hidden_size = std::atoi(argv[3]);
  const int64_t vocab_size = std::atoi(argv[4]);
  const auto dtype = static_cast<DataType>(std::atoi(argv[5]));
  CrossEntropyOptions options{};
  options.ignore_class = -100;
  options.label_smoothing = std::stof(argv[6]);
  options.z_loss = std::stof(argv[7]);
  const int64_t* labels = ReadInput<int64_t>("labels");
  const float* loss_weights = ReadInput("weights");

  SoftmaxCrossEntropyParams softmax_params{};
  softmax_params.token_count = token_count;
  softmax_params.vocab_size = vocab_size;
  softmax_params.options = options;
  softmax_params.dtype = dtype;
  softmax_params.labels = labels;
  softmax_params.logits = ReadInput("logits");
  float* losses = AllocateOutput("softmax_losses", 4 * token_count);
  void* grad_logits = AllocateOutput("logits_gradient", std::filesystem::file_size("logits"));
  SoftmaxCrossEntropyParams rescale_params = softmax_params;
  rescale_params.logits = grad_logits;

  LinearCrossEntropyParams linear_params{};
  linear_params.token_count = token_count;
  linear_params.vocab_size = vocab_size;
  linear_params.hidden_size = hidden_size;
  linear_params.options = options;
  linear_params.dtype = dtype;
  linear_params.labels = labels;
  linear_params.hidden = ReadInput("hidden");
  linear_params.embeddings = ReadInput("table");
  linear_params.bias = ReadInput("bias");
  linear_params.loss_weights = loss_weights;
  linear_params.uniform_samples = ReadInput("draws");
  linear_params.losses = AllocateOutput("linear_losses", 4 * token_count);
  linear_params.grad_hidden = AllocateOutput("hidden_gradient", 4 * token_count * hidden_size);
  linear_params.grad_embeddings = AllocateOutput("table_gradient", 4 * vocab_size * hidden_size);
  linear_params.grad_bias = AllocateOutput("bias_gradient", 4 * vocab_size);
#ifdef TF_NLM_EMULATE_CUDA
  const int64_t chunk_size = 4;
  void* workspace = Allocate(cuda::tf_nlm_get_workspace_bytes(&linear_params, chunk_size));
  if (cuda::tf_nlm_softmax_cross_entropy(nullptr, &softmax_params, losses, grad_logits) ||
      cuda::tf_nlm_rescale_softmax_gradient(nullptr, &rescale_params, loss_weights, grad_logits) ||
      cuda::tf_nlm_linear_cross_entropy(nullptr, &linear_params, chunk_size, workspace, false)) {
    return 1;
  }
#else
  const auto run_workers = [](int worker_count, const std::function<void(int)>& work) {
    std::vector<std::thread> threads;
    for (int worker = 0; worker < worker_count; ++worker) threads.emplace_back(work, worker);
    for (std::thread& thread : threads) thread.join();
  };
  const auto allocate = [](int64_t count) { return static_cast<float*>(Allocate(4 * count)); };
  const cpu::CpuContext context = {cpu::kBaseline, std::atoi(argv[8]), run_workers, allocate};
  cpu::SoftmaxCrossEntropy(context, softmax_params, losses, grad_logits);
  cpu::RescaleSoftmaxGradient(context, rescale_params, loss_weights, grad_logits);
  if (dtype == DataType::kFloat32) cpu::LinearCrossEntropy(context, linear_params);
  if (dtype == DataType::kFloat32) RunDense(context, token_count, hidden_size, vocab_size);
  if (ReadInput("attention")) RunAttention(context, token_count, 2 * hidden_size);
  if (ReadInput("words")) RunWordVectors(context, hidden_size);
  if (const bool* mask = ReadInput<bool>("mask")) RunLstm(context, mask, token_count, hidden_size);
#endif
  for (const auto& [name, buffer, bytes] : output_files) {
    std::ofstream(name, std::ios::binary).write(static_cast<char*>(buffer), bytes);
  }
}
