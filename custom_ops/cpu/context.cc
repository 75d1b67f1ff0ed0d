#include <algorithm>
#include <atomic>
#include <thread>

#include "custom_ops/cpu/kernels.h"

namespace tf_nlm::cpu {

void CpuContext::ParallelFor(int64_t count, double cost,
                             const std::function<void(int64_t, int)>& task) const {
  constexpr double kMinCyclesPerThread = 100'000;
  const int worker_count =
      std::min<double>({1.0 * thread_count, 1.0 * count, cost / kMinCyclesPerThread});
  std::atomic<int64_t> next_index = 0;
  const auto work = [&](int worker) {
    for (int64_t index = next_index++; index < count; index = next_index++) task(index, worker);
  };
  if (worker_count <= 1) return work(0);
  run_workers(worker_count, work);
}

// Steps are too short to sleep between, and a barrier would deadlock if the thread pool ran the
// workers sequentially. Each worker therefore claims its own shard, steals unclaimed ones, and
// spins only on shards that a running thread has claimed.
void CpuContext::ParallelForSteps(int64_t step_count, int64_t count, double cost,
                                  const std::function<void(int64_t, int64_t)>& task) const {
  constexpr double kMinCyclesPerShard = 10'000;
  const int shard_count =
      std::min<double>({1.0 * thread_count, 1.0 * count, cost / kMinCyclesPerShard + 1});
  struct alignas(64) Counter {
    std::atomic<int64_t> value = 0;
  };
  std::vector<Counter> claimed_steps(shard_count);
  Counter completed_shards;
  const auto work = [&](int worker) {
    while (true) {
      const int64_t step = completed_shards.value / shard_count;
      if (step >= step_count) break;
      for (int i = 0; i < shard_count; ++i) {
        const int shard = (worker + i) % shard_count;
        int64_t expected = step;
        if (!claimed_steps[shard].value.compare_exchange_strong(expected, step + 1)) continue;
        const int64_t start = shard * count / shard_count;
        const int64_t end = (shard + 1) * count / shard_count;
        for (int64_t index = start; index < end; ++index) task(step, index);
        ++completed_shards.value;
      }
      for (int spin_count = 0; completed_shards.value < (step + 1) * shard_count; ++spin_count) {
        if (spin_count > 10'000) std::this_thread::yield();
      }
    }
  };
  if (shard_count <= 1) return work(0);
  run_workers(shard_count, work);
}

std::vector<const MicroKernelTable*> GetSupportedMicroKernels() {
  std::vector<const MicroKernelTable*> supported;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) supported.push_back(&kAvx2);
  // Ranked below AVX2 because it has not been validated or benchmarked on AVX-512 hardware.
  if (__builtin_cpu_supports("avx512f")) supported.push_back(&kAvx512);
#endif
  supported.push_back(&kBaseline);
  return supported;
}

}  // namespace tf_nlm::cpu
