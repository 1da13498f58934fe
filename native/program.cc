#include "program.h"

#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "copy_run.h"

namespace onnxpad {
namespace {

// From this many bytes on, a plain loop is faster than a shuffle for each vector.
constexpr int kLongStepBytes = 96;

// The portable path: a "vector" of one element.
template <uint32_t kBytes>
void run_by_element(const Program& program, const Walk& walk, const Vector& fill) {
  const Vector* const patterns = program.patterns.data();
  for (int64_t stream = 0; stream < walk.streams; ++stream) {
    for (int64_t time = 0; time < walk.times; ++time) {
      const uint8_t* const from = walk.from + stream * walk.from_apart + time * walk.from_stride;
      uint8_t* const to = walk.to + stream * walk.to_apart + time * walk.to_stride;
      for (const Step step : program.steps) {
        const uint8_t* const x = from + step.from[0];
        uint8_t* const y = to + step.to;
        if (step.bytes == kBytes) {
          std::memcpy(y, patterns[step.pattern].bytes[0] ? fill.bytes : x, kBytes);
        } else if (step.pattern == kLongFill) {
          copy_run(fill.bytes, 0, y, step.bytes / kBytes, kBytes);
        } else {
          copy_run(x, int64_t{step.pattern} - 1, y, step.bytes / kBytes, kBytes);
        }
      }
    }
  }
}

Program::Runner by_element(int bytes) {
  switch (bytes) {
    case 1:
      return run_by_element<1>;
    case 2:
      return run_by_element<2>;
    case 4:
      return run_by_element<4>;
    case 8:
      return run_by_element<8>;
    default:
      return run_by_element<16>;
  }
}

}  // namespace

ProgramBuilder::ProgramBuilder(Isa isa, int element_bytes, int windows)
    : element_bytes_(element_bytes), windows_(windows) {
  program_.element_bytes = element_bytes;
  has_vectors_ = use_vectors(program_, isa, element_bytes % 4 == 0);
  if (has_vectors_) return;
  program_.run = by_element(element_bytes);
  program_.width = program_.lane = element_bytes;
}

void ProgramBuilder::add(const Run& run) {
  const int64_t bytes = run.count * element_bytes_;
  const bool is_fill = run.source == kFill;
  const bool is_long = bytes >= (has_vectors_ ? kLongStepBytes : 4 * element_bytes_);
  if (is_long && (run.step >= 0 || !has_vectors_)) {
    flush();
    program_.has_long_steps = true;
    windows_[0].low = is_fill ? 0 : run.source;
    add_step(is_fill ? kLongFill : static_cast<uint32_t>(run.step + 1), bytes,
             run.step == 1 ? bytes : element_bytes_);
    return;
  }
  for (int64_t i = 0; i < run.count; ++i) add_element(run.source + i * run.step);
}

Program ProgramBuilder::finish() {
  flush();
  return std::move(program_);
}

// A step takes elements for as long as they fit in one vector, and their sources in its windows.
void ProgramBuilder::add_element(int64_t source) {
  if (static_cast<int>(pending_.size()) * element_bytes_ == program_.width) flush();
  while (source != kFill && !cover(source)) flush();
  pending_.push_back(source);
}

bool ProgramBuilder::cover(int64_t source) {
  for (Window& window : windows_) {
    const int64_t low = window.high == kFill ? source : std::min(window.low, source);
    const int64_t high = std::max(window.high, source);
    int64_t taken = high - low;
    for (const Window& other : windows_) {
      if (program_.blends_first && &other != &window) taken += other.size();
    }
    if (taken * element_bytes_ < program_.width) {
      window = {low, high};
      return true;
    }
  }
  return false;
}

// Moves the higher window down, until what it holds lies just above what the lower one holds.
void ProgramBuilder::blend_windows(std::string& pattern) {
  Window &a = windows_[0], &b = windows_[1];
  if (b.low < a.low) std::swap(a, b);
  b.low -= a.size();
  std::fill(pattern.begin() + kMaskAt + a.size() * element_bytes_, pattern.end(), '\xff');
}

void ProgramBuilder::flush() {
  if (pending_.empty()) return;
  const int lane = program_.lane;
  std::string pattern(kWidestVector, '\0');
  const bool blends = program_.blends_first && windows_.size() == 2 && windows_[1].size() > 0;
  if (blends) blend_windows(pattern);
  int at = 0;
  for (int64_t source : pending_) {
    const bool second = source < windows_[0].low || source > windows_[0].high;
    const int64_t low = second ? windows_.back().low : windows_[0].low;
    const int64_t start = (second && !blends) * program_.width + (source - low) * element_bytes_;
    for (int byte = 0; byte < element_bytes_; byte += lane, at += lane) {
      if (source == kFill) {
        std::memset(&pattern[at], 0xff, lane);
      } else {
        pattern[at] = static_cast<char>((start + byte) / lane);
      }
    }
  }
  const auto next = static_cast<uint32_t>(program_.patterns.size());
  const auto [known, is_new] = known_patterns_.try_emplace(pattern, next);
  if (is_new) std::memcpy(program_.patterns.emplace_back().bytes, pattern.data(), kWidestVector);
  add_step(known->second, at, program_.width);
  pending_.clear();
}

void ProgramBuilder::add_step(uint32_t pattern, int64_t bytes, int64_t bytes_read) {
  const auto narrow = [](int64_t n) { return static_cast<uint32_t>(n); };
  const int64_t first = windows_[0].low * element_bytes_;
  const int64_t second =
      windows_.back().high == kFill ? first : windows_.back().low * element_bytes_;
  program_.steps.push_back(
      {{narrow(first), narrow(second)}, narrow(written_), pattern, narrow(bytes)});
  program_.reads = std::max(program_.reads, std::max(first, second) + bytes_read);
  program_.writes = std::max(program_.writes, written_ + std::max<int64_t>(bytes, program_.width));
  written_ += bytes;
  std::fill(windows_.begin(), windows_.end(), Window{});
}

Isa choose_isa() {
  const char* const given = std::getenv("ONNXPAD_ISA");
  const std::string name = given && *given ? given : "avx512";
  if (name == "portable") return Isa::kPortable;
  if (name == "avx2" || name == "neon") return std::min(Isa::kBase, best_isa());
  if (name == "avx512") return best_isa();
  throw std::invalid_argument("ONNXPAD_ISA must be portable, neon, avx2 or avx512");
}

#if !defined(ONNXPAD_X86) && !defined(ONNXPAD_NEON)
Isa best_isa() { return Isa::kPortable; }

bool use_vectors(Program&, Isa, bool) { return false; }
#endif

}  // namespace onnxpad
