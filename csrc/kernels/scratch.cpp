#include "scratch.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include <memory>

namespace vit {

void* thread_scratch_bytes(size_t bytes) {
  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };
  thread_local std::unique_ptr<CacheLine[]> lines;
  thread_local size_t capacity = 0;

  if (bytes > capacity) {
    const size_t count = (bytes + sizeof(CacheLine) - 1) / sizeof(CacheLine);
    lines.reset(new CacheLine[count]);
    capacity = count * sizeof(CacheLine);
  }
#ifdef __SANITIZE_ADDRESS__
  // Room left by an earlier, larger call must not hide an overrun.
  ASAN_POISON_MEMORY_REGION(lines.get(), capacity);
  ASAN_UNPOISON_MEMORY_REGION(lines.get(), bytes);
#endif
  return lines.get();
}

}  // namespace vit
