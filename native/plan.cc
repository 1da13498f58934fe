#include "plan.h"

#include "copy_run.h"

namespace onnxpad {
namespace {

constexpr int64_t kCellBytes = 4096;  // so that its steps and patterns stay in the L1 cache
constexpr int64_t kBlockBytes = 2048;
constexpr int64_t kMostBorderBytes = 1 << 15;  // a row with wider borders gets no program
constexpr int64_t kLeastCells = 8;             // fewer would not repay the making of a program
constexpr int64_t kBytesPerPart = 1 << 18;
constexpr int64_t kMostParts = 256;

}  // namespace

struct Plan::Call {
  Vector fill;
  const uint8_t* input;
  uint8_t* output;
  int64_t output_end;  // of the first stream
  int64_t streams, from_apart, to_apart;

  // In every stream. Offsets are in bytes; `from` may be kFill.
  void copy(int64_t from, int64_t step, int64_t to, int64_t count, int64_t bytes) const {
    for (int64_t s = 0; s < streams; ++s) {
      const uint8_t* const x = from == kFill ? fill.bytes : input + from + s * from_apart;
      copy_run(x, step, output + to + s * to_apart, count, bytes);
    }
  }
};

Plan::Plan(Geometry geometry, Isa isa)
    : geometry_(std::move(geometry)), span_(geometry_.axes.size(), geometry_.unit) {
  const std::vector<Axis>& axes = geometry_.axes;
  const int64_t element = geometry_.element_bytes;
  outer_ = axes.size() - 1;
  for (size_t a = outer_; a > 0; --a) span_[a - 1] = span_[a] * axes[a].length;

  const Axis& row = axes.back();
  const int64_t inside =
      std::min(row.length, row.begin + row.first + row.count) - std::max<int64_t>(row.begin, 0);
  const int64_t border = (row.length - std::max<int64_t>(inside, 0)) * geometry_.unit;
  const auto can_be_a_cell = [&](size_t a) {  // all under axis `a`
    const bool is_row = a + 2 == axes.size();
    return (is_row ? border * element <= kMostBorderBytes : span_[a] * element <= kCellBytes) &&
           std::max(span_[a], axes[a].stride) * element <= INT32_MAX &&  // as a Step holds
           geometry_.output_elements / span_[a] >= kLeastCells;
  };
  while (outer_ > 0 && can_be_a_cell(outer_ - 1)) --outer_;
  if (outer_ == axes.size() - 1) return;

  const Axis& top = axes[0];
  const auto position = [&](int64_t i) {
    return std::clamp<int64_t>(top.begin + i, 0, top.length);
  };
  const int64_t start = position(top.first), stop = position(top.first + top.count);
  const int64_t under_each = span_[0] / span_[outer_];
  streams_ = std::clamp<int64_t>(stop - start, 1, kMostStreams);
  first_streamed_ = start * under_each;
  cells_in_a_stream_ = (stop - start) / streams_ * under_each;
  if (cells_in_a_stream_ < kLeastCells) cells_in_a_stream_ = 0;

  cell_ = compile(isa, 1);
  const int64_t widest = std::max(span_[outer_], axes[outer_].stride) * element;
  const int64_t cells = std::min(kBlockBytes / widest, axes[outer_].count / kLeastCells);
  if (cells > 1) block_ = compile(isa, cells_in_a_block_ = cells);
}

Program Plan::compile(Isa isa, int64_t cells) const {
  const auto with = [&](int windows) {
    ProgramBuilder builder(isa, geometry_.element_bytes, windows);
    for (int64_t i = 0; i < cells; ++i) {
      describe(builder, outer_ + 1, i * geometry_.axes[outer_].stride);
    }
    return builder.finish();
  };
  // A second load pays if it saves an eighth of the stores, as where wrap reads a row's far end.
  Program one = with(1), two = with(2);
  return std::move(two.steps.size() * 8 < one.steps.size() * 7 ? two : one);
}

void Plan::describe(ProgramBuilder& builder, size_t level, int64_t source) const {
  const Axis& axis = geometry_.axes[level];
  const bool is_last = level + 1 == geometry_.axes.size();
  for (int64_t o = 0; o < axis.length;) {
    const Run run = run_at(geometry_.mode, axis, o, axis.length);
    o += run.count;
    if (run.source == kFill) {
      builder.add({kFill, 0, run.count * span_[level]});
    } else if (is_last && (run.step == 1 || geometry_.unit == 1)) {
      builder.add({source + run.source * axis.stride, run.step, run.count * geometry_.unit});
    } else {
      for (int64_t i = 0; i < run.count; ++i) {
        const int64_t inner = source + (run.source + i * run.step) * axis.stride;
        is_last ? builder.add({inner, 1, geometry_.unit}) : describe(builder, level + 1, inner);
      }
    }
  }
}

int64_t Plan::most_parts() const {
  const int64_t bytes = geometry_.output_elements * geometry_.element_bytes;
  const int64_t cells = geometry_.output_elements / span_[outer_];
  return std::max<int64_t>(std::min({bytes / kBytesPerPart, cells, kMostParts}), 1);
}

// Calls visit(position, run) over the flat positions [begin, end) of the axes up to `level`.
// The run's source is an offset in elements, and its step is along that axis.
template <class Visit>
void Plan::for_each_run(size_t level, int64_t begin, int64_t end, Visit visit) const {
  const Axis& axis = geometry_.axes[level];
  int64_t line = begin / axis.length;
  for (int64_t start = line * axis.length; start < end; start += axis.length, ++line) {
    const int64_t base =
        source_offset(geometry_.mode, geometry_.axes.data(), static_cast<int>(level), line);
    const int64_t stop = std::min(axis.length, end - start);
    for (int64_t o = std::max<int64_t>(begin - start, 0); o < stop;) {
      Run run = base == kFill ? Run{kFill, 0, stop - o} : run_at(geometry_.mode, axis, o, stop);
      if (run.source != kFill) run.source = base + run.source * axis.stride;
      visit(start + o, run);
      o += run.count;
    }
  }
}

void Plan::write(const void* input, void* output, const void* fill, int64_t part,
                 int64_t parts) const {
  const int64_t element = geometry_.element_bytes, span = span_[outer_];
  const int64_t cells = geometry_.output_elements / span;
  const auto bound = [&](int64_t p) { return cells / parts * p + std::min(p, cells % parts); };
  const int64_t begin = bound(part), end = bound(part + 1);
  if (begin == end) return;
  Call call{{}, static_cast<const uint8_t*>(input), static_cast<uint8_t*>(output), 0, 1, 0, 0};
  call.to_apart = cells_in_a_stream_ * span * element;
  call.from_apart = call.to_apart / span_[0] * geometry_.axes[0].stride;
  for (int i = 0; fill && i < kWidestVector; ++i) {
    call.fill.bytes[i] = static_cast<const uint8_t*>(fill)[i & (element - 1)];
  }
  const int64_t first = first_streamed_, last = first + streams_ * cells_in_a_stream_;
  const auto in_a_stream = [&](int64_t cell) {
    return first + (std::clamp(cell, first, last) - first) / streams_;
  };
  write_range(call, 1, begin, std::min(end, first));
  write_range(call, streams_, in_a_stream(begin), in_a_stream(end));
  write_range(call, 1, std::max(begin, last), end);
}

void Plan::write_range(Call& call, int64_t streams, int64_t begin, int64_t end) const {
  if (begin >= end) return;
  call.streams = streams;
  call.output_end = end * span_[outer_] * geometry_.element_bytes;
  if (!cell_.run) return write_units(call, begin, end);
  for_each_run(outer_, begin, end, [&](int64_t at, const Run& run) { write_cells(call, at, run); });
}

void Plan::write_cells(const Call& call, int64_t at, const Run& run) const {
  const int64_t element = geometry_.element_bytes, span = span_[outer_];
  if (run.source == kFill) {
    return call.copy(kFill, 0, at * span * element, run.count * span, element);
  }
  const int64_t to_step = span * element;
  const int64_t from_step = run.step * geometry_.axes[outer_].stride * element;
  const auto from = [&](int64_t cell) { return run.source * element + cell * from_step; };
  const auto to = [&](int64_t cell) { return (at + cell) * to_step; };
  const int64_t input_end =
      geometry_.input_elements * element - (call.streams - 1) * call.from_apart;
  int64_t done = 0;
  const auto advance = [&](const Program& program, int64_t cells) {
    // A program reaches past its cells, so near the end of the input or the part it must not run.
    const auto is_safe = [&](int64_t cell) {
      return from(cell) + program.reads <= input_end &&
             to(cell) + program.writes <= call.output_end;
    };
    int64_t times = done < run.count && is_safe(done) ? (run.count - done) / cells : 0;
    while (times > 1 && !is_safe(done + (times - 1) * cells)) --times;
    if (times == 0) return false;
    const Walk walk{call.input + from(done), call.output + to(done), times,
                    cells * from_step,       cells * to_step,        call.streams,
                    call.from_apart,         call.to_apart};
    program.run(program, walk, call.fill);
    done += times * cells;
    return true;
  };
  if (run.step == 1 && block_.run) advance(block_, cells_in_a_block_);
  while (done < run.count) {
    if (advance(cell_, 1)) continue;
    const int64_t units = span / geometry_.unit;
    write_units(call, (at + done) * units, (at + done + 1) * units);
    ++done;
  }
}

void Plan::write_units(const Call& call, int64_t begin, int64_t end) const {
  const int64_t element = geometry_.element_bytes, unit = geometry_.unit;
  for_each_run(geometry_.axes.size() - 1, begin, end, [&](int64_t at, const Run& run) {
    const int64_t to = at * unit * element;
    if (run.source == kFill) {
      call.copy(kFill, 0, to, run.count * unit, element);
    } else {
      call.copy(run.source * element, run.step, to, run.count, unit * element);
    }
  });
}

}  // namespace onnxpad
