// What one thread of the GPU kernel does. It compiles for the host too, where tests run it.
#pragma once

#include <cstring>
#include <type_traits>

#include "gpu_plan.h"

#ifdef __CUDA_ARCH__
#define ONNXPAD_UNROLL _Pragma("unroll")
#else
#define ONNXPAD_UNROLL
#endif

namespace onnxpad::gpu {

template <size_t kAlignment>
struct alignas(kAlignment) Bytes16 {
  uint64_t halves[2];
};

// Every thread of a block runs `fill_table`, and after a barrier `copy`.
template <class WordType, class IndexType, bool kTable>
struct Kernel {
  using Word = WordType;
  using Index = IndexType;
  static constexpr bool kHasTable = kTable;
  static constexpr int kWords = words_in_a_store(sizeof(Word));

  static Word fill_of(const Plan& plan) {
    Word word;
    std::memcpy(&word, plan.fill, sizeof word);
    return word;
  }

  ONNXPAD_EVERYWHERE Kernel(const Plan& plan, unsigned block, unsigned thread, Index* table)
      : plan_(plan), table_(table), thread_(thread) {
    const unsigned spans = static_cast<unsigned>(plan.spans), band = block / spans;
    const Index span_start = Index(block - band * spans) * kThreads * kWords;
    place_ = span_start + Index(thread) * kWords;
    first_row_ = span_start / Index(plan.row_length);
    first_group_ = Index(band) * plan.band_height;
    const Index groups_left = Index(plan.groups) - first_group_;
    groups_ = groups_left < plan.band_height ? int(groups_left) : plan.band_height;
  }

  ONNXPAD_EVERYWHERE void fill_table() const {
    for (int entry = thread_; entry < groups_ * plan_.table_width; entry += kThreads) {
      const int group = entry / plan_.table_width, column = entry - group * plan_.table_width;
      const Index row = (first_group_ + group) * Index(plan_.group_rows) + first_row_ + column;
      if (row >= plan_.rows) continue;
      table_[entry] = Index(source_offset(plan_.mode, plan_.axes, plan_.outer_rank, row));
    }
  }

  ONNXPAD_EVERYWHERE void copy(const Word* __restrict__ x, Word* __restrict__ y, Word fill) const {
    if (place_ >= group_length()) return;
    const Sources sources = find_sources();
    const bool has_last_group = first_group_ + groups_ == plan_.groups;
    const bool last_is_cut = has_last_group && place_ + kWords > plan_.last_group_length;
    const int whole = plan_.are_stores_aligned ? groups_ - last_is_cut : 0;
    int group = 0;
    for (; group + kGroupsAtOnce <= whole; group += kGroupsAtOnce) {
      copy_stores<kGroupsAtOnce>(sources, group, x, y, fill);
    }
    for (; group < whole; ++group) copy_stores<1>(sources, group, x, y, fill);
    for (; group < groups_; ++group) {
      const bool is_last = has_last_group && group == groups_ - 1;
      const Index length = is_last ? Index(plan_.last_group_length) : group_length();
      ONNXPAD_UNROLL
      for (int w = 0; w < kWords; ++w) {
        if (place_ + w < length) y[destination(group) + w] = read(sources, group, w, x, fill);
      }
    }
  }

 private:
  struct alignas(alignof(Word) * kWords) Store {
    Word words[kWords];
  };

  // For each word of the thread's store: its column in the table, and its offset from the start
  // that stands there. With no table, the offset is from the start of the group.
  struct Sources {
    int column[kWords];
    Index offset[kWords];
  };

  // Divides for the first word only, and walks from there along the last axis, a line at a time.
  ONNXPAD_EVERYWHERE Sources find_sources() const {
    const Axis& last = plan_.axes[plan_.rank - 1];
    const Index row_length = Index(plan_.row_length), line_length = Index(last.length);
    Index row = place_ / row_length, in_row = place_ - row * row_length;
    Index line = in_row / line_length, in_line = in_row - line * line_length;
    Index start = line_start(line);
    Sources sources{};
    ONNXPAD_UNROLL
    for (int w = 0; w < kWords; ++w, ++in_row, ++in_line) {
      if (place_ + w >= group_length()) break;
      if (in_row == row_length) {
        ++row;
        start = line_start(line = in_line = in_row = 0);
      } else if (in_line == line_length) {
        in_line = 0;
        start = line_start(++line);
      }
      const Index i = Index(source_index(plan_.mode, last, in_line));
      const Index row_start = kTable ? 0 : row * Index(plan_.axes[0].stride);
      sources.column[w] = int(row - first_row_);
      sources.offset[w] = (start | i) < 0 ? Index(kFill) : row_start + start + i;
    }
    return sources;
  }

  ONNXPAD_EVERYWHERE Index line_start(Index line) const {
    const int rank = plan_.rank - plan_.outer_rank - 1;
    return Index(source_offset(plan_.mode, plan_.axes + plan_.outer_rank, rank, line));
  }

  ONNXPAD_EVERYWHERE Word read(const Sources& sources, int group, int w, const Word* x,
                               Word fill) const {
    const Index start =
        kTable ? table_[group * plan_.table_width + sources.column[w]]
               : (first_group_ + group) * Index(plan_.group_rows) * Index(plan_.axes[0].stride);
    return (start | sources.offset[w]) < 0 ? fill : x[start + sources.offset[w]];
  }

  template <int kGroups>
  ONNXPAD_EVERYWHERE void copy_stores(const Sources& sources, int group, const Word* x, Word* y,
                                      Word fill) const {
    Store stores[kGroups];
    ONNXPAD_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      ONNXPAD_UNROLL
      for (int w = 0; w < kWords; ++w) stores[g].words[w] = read(sources, group + g, w, x, fill);
    }
    ONNXPAD_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      *reinterpret_cast<Store*>(y + destination(group + g)) = stores[g];
    }
  }

  ONNXPAD_EVERYWHERE Index group_length() const {
    return Index(plan_.group_rows) * Index(plan_.row_length);
  }

  ONNXPAD_EVERYWHERE Index destination(int group) const {
    return (first_group_ + group) * group_length() + place_;
  }

  const Plan& plan_;
  Index* const table_;
  const int thread_;
  Index place_;      // of the thread's store, within a group
  Index first_row_;  // of the block's span, within a group
  Index first_group_;
  int groups_;  // in the block's band
};

// Calls `use` with a null pointer to the kernel that suits the plan.
template <class Use>
void choose_kernel(const Plan& plan, Use use) {
  const auto with_index = [&](auto word, auto index) {
    using Word = decltype(word);
    using Index = decltype(index);
    plan.has_table ? use(static_cast<Kernel<Word, Index, true>*>(nullptr))
                   : use(static_cast<Kernel<Word, Index, false>*>(nullptr));
  };
  const auto with_word = [&](auto word) {
    plan.is_huge ? with_index(word, int64_t{}) : with_index(word, int32_t{});
  };
  switch (plan.word_bytes) {
    case 1:
      return with_word(uint8_t{});
    case 2:
      return with_word(uint16_t{});
    case 4:
      return with_word(uint32_t{});
    case 8:
      return with_word(uint64_t{});
    default:
      return plan.is_word_aligned ? with_word(Bytes16<16>{}) : with_word(Bytes16<8>{});
  }
}

}  // namespace onnxpad::gpu
