// Cuts one attention call into tasks, which threads take in turn.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

namespace vit {

// Queries that the kernel holds across its vectors, and so the smallest piece of work.
inline constexpr int kQueryBlock = 64;

struct Frame {
  int64_t first_query, queries;
  int64_t first_key, keys;

  int64_t query_blocks() const { return (queries + kQueryBlock - 1) / kQueryBlock; }
};

// A run of one frame's query blocks, numbered through the first head, then the second, and so on.
struct AttentionTask {
  Frame frame;
  int64_t begin, end;
};

class AttentionTasks {
 public:
  AttentionTasks(std::span<const int64_t> query_lengths, std::span<const int64_t> key_lengths, int64_t heads,
                 int64_t max_threads);

  // How many threads the work can keep busy.
  int64_t threads() const { return threads_; }
  int64_t longest_queries() const { return longest_queries_; }
  int64_t longest_keys() const { return longest_keys_; }

  // Null when none is left. Any thread may call it.
  const AttentionTask* take();

 private:
  std::vector<AttentionTask> tasks_;
  std::atomic<size_t> next_ = 0;
  int64_t threads_ = 1, longest_queries_ = 0, longest_keys_ = 0;
};

}  // namespace vit
