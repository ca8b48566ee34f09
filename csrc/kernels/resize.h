// Resizes a picture and cuts it into patches in one pass, in the fixed-point arithmetic of torch's uint8 resize: along
// the rows first, rounded to bytes, then down the columns.
//
// Sixteen rows are transposed at a time. Then either direction is a weighted sum of lines, 16 pixels wide.
// B holds 16 running sums: B(initial), add(line, next line, their two weights), bytes(shift).
#pragma once

#include "target.h"

namespace vit {
namespace {

constexpr int kBlock = 16, kChannels = 3;
using Bytes [[gnu::vector_size(kBlock)]] = uint8_t;

struct Line {
  Bytes channels[kChannels];
};

#ifdef __clang__
#define VIT_PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define VIT_PICK(a, b, ...) __builtin_shuffle(a, b, Bytes{__VA_ARGS__})
#endif

inline void transpose(Bytes (&block)[kBlock]) {
  VIT_UNROLLED_FOR (int round = 0; round < 4; ++round) {
    Bytes zipped[kBlock];
    VIT_UNROLLED_FOR (int i = 0; i < kBlock / 2; ++i) {
      const Bytes a = block[i], b = block[i + kBlock / 2];
      zipped[2 * i] = VIT_PICK(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      zipped[2 * i + 1] = VIT_PICK(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    VIT_UNROLLED_FOR (int i = 0; i < kBlock; ++i) block[i] = zipped[i];
  }
}

// `line(tap)` points to three channels.
template <class B, class LineAt>
Line blend(const ResizeAxis& axis, int64_t index, LineAt line) {
  if (axis.taps == 1) return {line(0)[0], line(0)[1], line(0)[2]};
  const int16_t* weights = axis.weights + index * axis.taps;
  const B half(1 << (axis.shift - 1));
  B sums[kChannels] = {half, half, half};
  for (int64_t tap = 0; tap < axis.taps; tap += 2) {
    VIT_UNROLLED_FOR (int c = 0; c < kChannels; ++c) sums[c].add(line(tap)[c], line(tap + 1)[c], weights + tap);
  }
  return {sums[0].bytes(axis.shift), sums[1].bytes(axis.shift), sums[2].bytes(axis.shift)};
}

// Sixteen rows from `top`, as one vector for each byte of a row.
inline void read_columns(const ResizeArgs& args, int64_t top, Bytes* columns) {
  const uint8_t* rows[kBlock];
  for (int i = 0; i < kBlock; ++i) rows[i] = args.source + std::min(top + i, args.height - 1) * args.row_stride;
  const int64_t bytes = args.width * args.pixel_size;
  int64_t done = 0;
  for (; done + kBlock <= bytes; done += kBlock) {
    Bytes block[kBlock];
    VIT_UNROLLED_FOR (int i = 0; i < kBlock; ++i) std::memcpy(&block[i], rows[i] + done, kBlock);
    transpose(block);
    VIT_UNROLLED_FOR (int i = 0; i < kBlock; ++i) columns[done + i] = block[i];
  }
  for (; done < bytes; ++done) {
    for (int i = 0; i < kBlock; ++i) columns[done][i] = rows[i][done];
  }
}

// Into sixteen rows of `blocks` lines each.
template <class B>
void resize_across(const ResizeArgs& args, const Bytes* columns, int64_t blocks, Line* rows) {
  for (int64_t block = 0; block < blocks; ++block) {
    Bytes planes[kChannels][kBlock];
    for (int i = 0; i < kBlock; ++i) {
      const int64_t x = std::min(block * kBlock + i, args.across.size - 1);
      const Bytes* first = columns + args.across.starts[x] * args.pixel_size;
      const Line line = blend<B>(args.across, x, [&](int64_t tap) { return first + tap * args.pixel_size; });
      VIT_UNROLLED_FOR (int c = 0; c < kChannels; ++c) planes[c][i] = line.channels[c];
    }
    for (int c = 0; c < kChannels; ++c) {
      transpose(planes[c]);
      VIT_UNROLLED_FOR (int i = 0; i < kBlock; ++i) rows[i * blocks + block].channels[c] = planes[c][i];
    }
  }
}

// One row whose width stays, as most do that come from a screen or a camera.
template <int PixelSize>
void split_channels(const uint8_t* row, int64_t blocks, Line* lines) {
  for (int64_t block = 0; block < blocks; ++block, row += kBlock * PixelSize) {
    uint8_t channels[PixelSize][kBlock];
    VIT_PRAGMA(GCC unroll 1)  // as a loop it becomes shuffles
    for (int i = 0; i < kBlock; ++i) {
      for (int c = 0; c < PixelSize; ++c) channels[c][i] = row[i * PixelSize + c];
    }
    std::memcpy(lines + block, channels, sizeof(Line));
  }
}

// From [side, channels, plane_size]. Patches lie token by token, and row by row inside each token.
// Side is a constant where that makes a copy one move.
template <class Side>
void cut_patches(const ResizeArgs& args, Side side, int64_t patch_row, const uint8_t* planes, int64_t plane_size) {
  const int64_t merge = args.merge, across = args.across.size / side;
  const int64_t first = patch_row / merge * merge * across + patch_row % merge * merge;
  for (int64_t x = 0; x < across; ++x) {
    uint8_t* patch = args.out + (first + x / merge * merge * merge + x % merge) * args.patch_stride;
    for (int c = 0; c < kChannels; ++c) {
      uint8_t* to = patch + c * args.channel_stride;
      const uint8_t* from = planes + c * plane_size + x * side;
      for (int64_t y = 0; y < side; ++y) std::memcpy(to + y * side, from + y * kChannels * plane_size, side);
    }
  }
}

template <class B>
VIT_KERNEL void resize_into_patches(const ResizeArgs args) {
  const int64_t blocks = (args.across.size + kBlock - 1) / kBlock, taps = args.down.taps;
  const int64_t ring_rows = (taps + 2 * kBlock - 1) / kBlock * kBlock;
  // Taps past the picture's edge have no weight, but are read.
  const int64_t column_count = (args.width + args.across.taps) * args.pixel_size;
  Bytes* const columns = thread_scratch<Bytes>(column_count + (ring_rows + args.side) * blocks * kChannels + taps);
  Bytes* const planes = columns + column_count;
  Line* const ring = reinterpret_cast<Line*>(planes + args.side * blocks * kChannels);
  const Line** const lines = reinterpret_cast<const Line**>(ring + ring_rows * blocks);

  const bool keeps_width = args.across.taps == 1 && args.width == blocks * kBlock && args.width == args.across.size;
  int64_t ready = 0;
  for (int64_t y = 0; y < args.down.size; ++y) {
    const int64_t top = args.down.starts[y] - args.first_row;
    while (ready < std::min(top + taps, args.height)) {
      Line* const next = ring + ready % ring_rows * blocks;
      if (keeps_width) {
        const uint8_t* row = args.source + ready++ * args.row_stride;
        args.pixel_size == 3 ? split_channels<3>(row, blocks, next) : split_channels<4>(row, blocks, next);
      } else {
        read_columns(args, ready, columns);
        resize_across<B>(args, columns, blocks, next);
        ready += kBlock;
      }
    }
    for (int64_t tap = 0; tap < taps; ++tap) lines[tap] = ring + (top + tap) % ring_rows * blocks;
    Bytes* const row = planes + y % args.side * kChannels * blocks;
    for (int64_t block = 0; block < blocks; ++block) {
      const Line line = blend<B>(args.down, y, [&](int64_t tap) { return lines[tap][block].channels; });
      VIT_UNROLLED_FOR (int c = 0; c < kChannels; ++c) row[c * blocks + block] = line.channels[c];
    }
    if ((y + 1) % args.side) continue;
    const auto cut = [&](auto side) {
      cut_patches(args, side, y / side, reinterpret_cast<uint8_t*>(planes), blocks * kBlock);
    };
    args.side == 16   ? cut(std::integral_constant<int64_t, 16>())
    : args.side == 14 ? cut(std::integral_constant<int64_t, 14>())
                      : cut(args.side);
  }
}

}  // namespace
}  // namespace vit
