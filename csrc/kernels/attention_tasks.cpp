#include "attention_tasks.h"

#include <algorithm>

namespace vit {
namespace {

// Costs count passes of one query block over one key.
constexpr int64_t kBlockOverhead = 16;  // transposing the block in and out
constexpr int64_t kMinTaskCost = 256;   // about the cost of waking a thread
// A task is at most this fraction of one thread's share of the work that is left.
constexpr int64_t kTasksPerShare = 2;

}  // namespace

// Tasks shrink as the work runs out. The early ones span whole heads, whose keys one thread then packs once; the late
// ones are single blocks, so that all threads end together whatever the frames' lengths and the cores' speeds.
AttentionTasks::AttentionTasks(std::span<const int64_t> query_lengths, std::span<const int64_t> key_lengths,
                               int64_t heads, int64_t max_threads) {
  std::vector<Frame> frames;
  int64_t first_query = 0, first_key = 0, cost_left = 0;
  for (size_t i = 0; i < query_lengths.size(); ++i) {
    const Frame& frame = frames.emplace_back(Frame{first_query, query_lengths[i], first_key, key_lengths[i]});
    first_query += frame.queries;
    first_key += frame.keys;
    cost_left += heads * frame.query_blocks() * (frame.keys + kBlockOverhead);
    longest_queries_ = std::max(longest_queries_, frame.queries);
    longest_keys_ = std::max(longest_keys_, frame.keys);
  }

  for (const Frame& frame : frames) {
    const int64_t head_blocks = frame.query_blocks(), blocks = heads * head_blocks;
    const int64_t block_cost = frame.keys + kBlockOverhead;
    for (int64_t begin = 0, end; begin < blocks; begin = end) {
      const int64_t budget = std::max(cost_left / (kTasksPerShare * max_threads), kMinTaskCost);
      end = std::min(begin + (budget + block_cost - 1) / block_cost, blocks);
      if (const int64_t head_start = end - end % head_blocks; head_start > begin) end = head_start;
      tasks_.push_back({frame, begin, end});
      cost_left -= (end - begin) * block_cost;
    }
  }
  threads_ = std::min<int64_t>(max_threads, tasks_.size());
}

const AttentionTask* AttentionTasks::take() {
  const size_t index = next_.fetch_add(1, std::memory_order_relaxed);
  return index < tasks_.size() ? &tasks_[index] : nullptr;
}

}  // namespace vit
