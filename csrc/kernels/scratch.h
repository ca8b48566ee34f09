// Working memory that a thread keeps between calls, so that its pages are faulted in once.
#pragma once

#include <cstddef>
#include <cstdint>

namespace vit {

// Uninitialised, aligned to a cache line, and valid until this thread's next call.
void* thread_scratch_bytes(size_t bytes);

template <class T>
T* thread_scratch(int64_t count) {
  return static_cast<T*>(thread_scratch_bytes(count * sizeof(T)));
}

}  // namespace vit
