// Allocator for the large buffers of the CPU kernels. malloc unmaps such buffers after each
// training step, and the resulting page faults cost more than the arithmetic. This allocator caches
// the most recently freed buffers on huge pages; MADV_FREE lets the OS reclaim them under memory
// pressure.
#ifndef TF_NLM_TENSORFLOW_CACHING_ALLOCATOR_H_
#define TF_NLM_TENSORFLOW_CACHING_ALLOCATOR_H_

#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "custom_ops/cpu/kernels.h"
#include "tensorflow/core/framework/allocator.h"

namespace tf_nlm {

class CachingAllocator : public tensorflow::Allocator {
 public:
  static constexpr size_t kHugePageBytes = 2 << 20;
  static constexpr size_t kMinBytes = 4 * kHugePageBytes;

  static CachingAllocator* Get() {
    // Never destroyed, because tensors may outlive static objects.
    static auto* const allocator = new CachingAllocator;
    return allocator;
  }

  std::string Name() override { return "tf_nlm_caching_allocator"; }

  void* AllocateRaw(size_t /* alignment */, size_t bytes) override {
    bytes = cpu::RoundUp(bytes, kHugePageBytes);
    const std::lock_guard lock(mutex_);
    const auto has_requested_size = [&](void* candidate) {
      return buffer_sizes_[candidate] == bytes;
    };
    const auto match = std::find_if(free_buffers_.begin(), free_buffers_.end(), has_requested_size);
    if (match != free_buffers_.end()) {
      void* buffer = *match;
      free_buffers_.erase(match);
      return buffer;
    }
    // A miss means that the shapes changed. Stale buffers must not add to the peak memory.
    ReleaseOldest(free_buffers_.size());
    void* buffer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer == MAP_FAILED) return nullptr;
    madvise(buffer, bytes, MADV_HUGEPAGE);
    buffer_sizes_[buffer] = bytes;
    return buffer;
  }

  void DeallocateRaw(void* buffer) override {
    constexpr size_t kMaxFreeBuffers = 4;
    const std::lock_guard lock(mutex_);
    madvise(buffer, buffer_sizes_[buffer], MADV_FREE);
    free_buffers_.push_back(buffer);
    if (free_buffers_.size() > kMaxFreeBuffers) ReleaseOldest(1);
  }

 private:
  void ReleaseOldest(size_t count) {
    for (size_t i = 0; i < count; ++i) {
      void* buffer = free_buffers_[i];
      munmap(buffer, buffer_sizes_[buffer]);
      buffer_sizes_.erase(buffer);
    }
    free_buffers_.erase(free_buffers_.begin(), free_buffers_.begin() + count);
  }

  std::mutex mutex_;
  std::map<void*, size_t> buffer_sizes_;
  std::vector<void*> free_buffers_;
};

}  // namespace tf_nlm

#endif  // TF_NLM_TENSORFLOW_CACHING_ALLOCATOR_H_
