// How the GPU kernel's work is shared out. This is plain C++, so tests run it without a GPU.
//
// The output is seen as rows, and the rows are taken in groups. Every group has the same pattern
// of borders along its rows. So a thread works out once where its place in a group reads from,
// and then copies that place in many groups, with no more arithmetic than an addition.
//
//              span 0      span 1      span 2
//   group 0  [ row | row | row | row | row ]  |
//   group 1  [ row | row | row | row | row ]  | a band: one block for each span
//   group 2  [ row | row | row | row | row ]  |
//
// A group is a whole number of stores, which keeps them aligned whatever the length of a row.
#pragma once

#include "geometry.h"

namespace onnxpad::gpu {

// These sizes did best of those tried in a sketch of this method, on an H100.
constexpr int kThreads = 256;     // in a block
constexpr int kStoreBytes = 8;    // or one word, if that is wider
constexpr int kGroupsAtOnce = 4;  // so many loads are in flight before the first store
constexpr int kTallestBand = 16;  // in groups
constexpr int kShortestRow = 64;  // in words, where the rows' starts need a table
constexpr int kMostAxes = 32;

// A block's table holds the start of each row that it touches.
constexpr int kTableSize = kTallestBand * (kThreads * kStoreBytes / kShortestRow + 2);

constexpr int words_in_a_store(int word_bytes) { return std::max(kStoreBytes / word_bytes, 1); }

// Lengths and offsets are in words. A word is as many elements as always move together.
struct Plan {
  // Throws std::invalid_argument if there are too many axes or blocks. The output is not empty.
  // `fill` is one element, or null for zero. The two buffers are not read.
  Plan(const Geometry& geometry, const void* input, const void* output, const void* fill);

  Mode mode;
  Axis axes[kMostAxes];
  int rank;
  int outer_rank;  // the first axes, which count rows. The others lie within a row.

  int64_t row_length, rows;
  int64_t group_rows, groups, last_group_length;
  int64_t spans;
  int band_height;
  unsigned blocks;

  bool has_table;   // if not, the rows start at even steps of axes[0].stride
  int table_width;  // entries for each group
  bool is_huge;     // an offset may need more than 32 bits

  int word_bytes;
  bool is_word_aligned;     // false only for 16-byte elements that lie at 8-byte addresses
  bool are_stores_aligned;  // if not, words are stored one by one
  unsigned char fill[kWidestElement];  // one word
};

}  // namespace onnxpad::gpu
