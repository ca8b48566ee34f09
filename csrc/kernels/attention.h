// Flash attention over frames of any length: the loops around attention_block.h, and what a thread keeps packed.
#pragma once

#include "attention_block.h"

namespace vit {
namespace {

// Query blocks that visit a key block while it is in cache. Each takes about 30 KiB, which should stay in L2.
constexpr int kQueryGroup = 16;
// Packed keys and values that a thread keeps. The rest of a longer frame is packed again for each query group.
constexpr int64_t kPackedBytes = 8 << 20;

// One thread's share of a call, and its scratch.
class AttentionWorker {
 public:
  AttentionWorker(const AttentionArgs& args, const AttentionTasks& tasks)
      : args_(args),
        shape_{ceil_div(args.size, 2), round_up(args.out_size, kNarrowValueTile),
               args.scale * std::numbers::log2e_v<float>} {
    // In vectors. Keys and values have room for what packing writes past their ends.
    query_size_ = shape_.pairs * kMaxVectors;
    output_size_ = shape_.columns * kMaxVectors;
    key_size_ = ceil_div(kKeyBlock * shape_.pairs, kLanes) + 1;
    value_size_ = ceil_div(kKeyBlock / 2 * shape_.columns, kLanes) + 2;
    slot_size_ = key_size_ + value_size_ + ceil_div(kKeyBlock / 2, kLanes);
    const int64_t score_size = kKeyBlock * kMaxVectors;

    const int64_t group = std::min<int64_t>(kQueryGroup, ceil_div(tasks.longest_queries(), kQueryBlock));
    const int64_t key_blocks = ceil_div(tasks.longest_keys(), kKeyBlock);
    kept_slots_ = std::min<int64_t>(key_blocks, kPackedBytes / (slot_size_ * sizeof(Pairs)));
    const int64_t slots = std::min(key_blocks, kept_slots_ + 1);

    const int64_t group_size = group * (query_size_ + output_size_);
    const int64_t size = score_size + group_size + slots * slot_size_;
    scores_ = static_cast<Floats*>(thread_scratch_bytes(size * sizeof(Floats)));
    group_ = reinterpret_cast<Pairs*>(scores_ + score_size);
    slots_ = group_ + group_size;
  }

  void run(const AttentionTask& task) {
    const int64_t head_blocks = task.frame.query_blocks();
    for (int64_t index = task.begin, count; index < task.end; index += count) {
      const int64_t block = index % head_blocks;
      count = std::min({int64_t{kQueryGroup}, head_blocks - block, task.end - index});
      attend_group(task.frame, index / head_blocks, block * kQueryBlock, count);
    }
  }

 private:
  template <class Data>
  static auto head_rows(const Strided<Data, 3>& x, int64_t first, int64_t count, int64_t head, int64_t width) {
    auto* start = x.template at<BFloat16>(first, head);
    return Rows<std::remove_pointer_t<decltype(start)>>{start, x.strides[0], count, width};
  }

  void attend_group(const Frame& frame, int64_t head, int64_t first_query, int64_t count) {
    const int64_t first = frame.first_query + first_query, rows = frame.queries - first_query;
    const auto queries = head_rows(args_.query, first, rows, head, args_.size);
    const auto out = head_rows(args_.out, first, rows, head, args_.out_size);

    QueryBlock blocks[kQueryGroup];
    for (int64_t first_key = 0; first_key < frame.keys; first_key += kKeyBlock) {
      const KeyBlock keys = key_block(frame, head, first_key);
      for (int64_t i = 0; i < count; ++i) {
        const auto block_queries = queries.slice(i * kQueryBlock, kQueryBlock);
        const int64_t vectors = ceil_div(block_queries.count, kLanes);
        QueryBlock& block = blocks[i];
        if (first_key == 0) {
          Pairs* const memory = group_ + i * (query_size_ + output_size_);
          block = {memory, reinterpret_cast<Floats*>(memory + query_size_), {}, {}};
          for (Floats& highest : block.highest) highest = Floats{} - std::numeric_limits<float>::max();
          pack_queries(block_queries, vectors, block.queries);
          std::memset(block.outputs, 0, shape_.columns * vectors * sizeof(Floats));
        }
        static constexpr std::array kAttend = {attend_block<1>, attend_block<2>, attend_block<3>, attend_block<4>};
        kAttend[vectors - 1](shape_, block, keys, scores_);
        if (first_key + kKeyBlock >= frame.keys) {
          unpack_outputs(block.outputs, block.totals, vectors, out.slice(i * kQueryBlock, kQueryBlock));
        }
      }
    }
  }

  // Packs the block unless this thread still holds it from an earlier query group of the same head.
  KeyBlock key_block(const Frame& frame, int64_t head, int64_t first_key) {
    const int64_t index = first_key / kKeyBlock;
    Pair* const slot = reinterpret_cast<Pair*>(slots_ + std::min(index, kept_slots_) * slot_size_);
    const KeyBlock block{std::min<int64_t>(kKeyBlock, frame.keys - first_key), slot, slot + key_size_ * kLanes,
                         slot + (key_size_ + value_size_) * kLanes};

    if (frame.first_key != packed_frame_ || head != packed_head_) {
      packed_frame_ = frame.first_key;
      packed_head_ = head;
      packed_blocks_ = 0;
    }
    if (index >= packed_blocks_) {
      const int64_t first = frame.first_key + first_key;
      pack_keys(head_rows(args_.key, first, block.count, head, args_.size), round_up(block.count, kKeyPadding),
                block.keys);
      pack_values(head_rows(args_.value, first, block.count, head, args_.out_size), shape_.columns, block.values);
      constexpr Pair kOne = 0x3f80;
      std::fill_n(block.ones, block.count / 2, kOne | kOne << 16);
      if (block.count % 2) block.ones[block.count / 2] = kOne;
      packed_blocks_ = std::min(index + 1, kept_slots_);
    }
    return block;
  }

  const AttentionArgs& args_;
  const HeadShape shape_;
  int64_t query_size_, output_size_, key_size_, value_size_, slot_size_, kept_slots_;
  Floats* scores_;
  Pairs *group_, *slots_;
  int64_t packed_frame_ = -1, packed_head_ = -1, packed_blocks_ = 0;
};

inline void attention(const AttentionArgs& args, AttentionTasks& tasks) {
  AttentionWorker worker(args, tasks);
  // Tiny weights would be subnormal, which is slow to produce and which the dot product reads as zero anyway.
  const unsigned flush_mode = _MM_GET_FLUSH_ZERO_MODE();
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
  while (const AttentionTask* task = tasks.take()) worker.run(*task);
  _MM_SET_FLUSH_ZERO_MODE(flush_mode);
}

}  // namespace
}  // namespace vit
