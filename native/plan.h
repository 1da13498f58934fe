// How the CPU pads one shape. A plan is made once, never changes, and may run on many threads.
//
// The trailing axes form a cell, small enough for a program. The axes before them are walked in
// runs, and each run is one call of that program. Whatever no program covers is walked in runs
// right down to the last axis. Where the first axis has no border it is cut into streams, which
// differ only in their offsets, so that one walk serves them all.
#pragma once

#include "program.h"

namespace onnxpad {

class Plan {
 public:
  Plan(Geometry geometry, Isa isa);

  const Geometry& geometry() const { return geometry_; }

  // How many parts are worth a thread each.
  int64_t most_parts() const;

  // Writes the output's part number `part` of `parts`, and no byte of another.
  // `fill` points to one element, or is null for zero.
  void write(const void* input, void* output, const void* fill, int64_t part, int64_t parts) const;

 private:
  struct Call;

  Program compile(Isa isa, int64_t cells) const;
  void describe(ProgramBuilder& builder, size_t level, int64_t source) const;
  template <class Visit>
  void for_each_run(size_t level, int64_t begin, int64_t end, Visit visit) const;
  void write_range(Call& call, int64_t streams, int64_t begin, int64_t end) const;
  void write_cells(const Call& call, int64_t at, const Run& run) const;
  void write_units(const Call& call, int64_t begin, int64_t end) const;

  Geometry geometry_;
  std::vector<int64_t> span_;  // by axis, the output elements under one position
  size_t outer_;               // the last axis that is not in the cell
  // Tiny cells would leave vectors half empty, so neighbours also get a program together.
  int64_t cells_in_a_block_ = 1;
  Program cell_, block_;
  int64_t streams_ = 1, first_streamed_ = 0, cells_in_a_stream_ = 0;
};

}  // namespace onnxpad
