#include "program.h"

#include <cstdlib>
#include <cstring>
#include <stdexcept>

namespace onnxpad {
namespace {

// From this many vectors on, one memcpy is faster than a step for each.
constexpr int kVectorsInALongCopy = 16;

// The portable path: a "vector" of one element.
template <uint32_t kBytes>
void run_by_element(const Program& program, const uint8_t* from, uint8_t* to, const Vector& fill,
                    int64_t times, int64_t from_stride, int64_t to_stride) {
  const Vector* const patterns = program.patterns.data();
  for (int64_t time = 0; time < times; ++time) {
    const uint8_t* const x = from + time * from_stride;
    uint8_t* const y = to + time * to_stride;
    for (const Step step : program.steps) {
      if (step.bytes > kBytes) {
        std::memcpy(y + step.to, x + step.from, step.bytes);
      } else {
        std::memcpy(y + step.to, patterns[step.pattern].bytes[0] ? fill.bytes : x + step.from,
                    kBytes);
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

ProgramBuilder::ProgramBuilder(Isa isa, int element_bytes) : element_bytes_(element_bytes) {
  program_.run = by_element(element_bytes);
  program_.width = program_.lane = element_bytes;
  use_vectors(program_, isa, element_bytes % 4 == 0);
}

void ProgramBuilder::add(const Run& run) {
  if (run.step == 1 && run.count * element_bytes_ >= kVectorsInALongCopy * program_.width) {
    flush();
    add_step(run.source, 0, run.count * element_bytes_);
    return;
  }
  for (int64_t i = 0; i < run.count; ++i) add_element(run.source + i * run.step);
}

Program ProgramBuilder::finish() {
  flush();
  return std::move(program_);
}

// A step takes elements for as long as they, and all that they read, fit in one vector.
void ProgramBuilder::add_element(int64_t source) {
  const int64_t room = program_.width / element_bytes_;
  const bool too_far = source != kFill && highest_ != kFill &&
                       std::max(highest_, source) - std::min(lowest_, source) >= room;
  if (too_far || static_cast<int64_t>(pending_.size()) == room) flush();
  pending_.push_back(source);
  if (source == kFill) return;
  lowest_ = highest_ == kFill ? source : std::min(lowest_, source);
  highest_ = std::max(highest_, source);
}

void ProgramBuilder::flush() {
  if (pending_.empty()) return;
  std::string pattern(kWidestVector, '\0');
  size_t at = 0;
  for (int64_t source : pending_) {
    for (int byte = 0; byte < element_bytes_; byte += program_.lane, at += program_.lane) {
      if (source == kFill) {
        pattern.replace(at, program_.lane, program_.lane, '\xff');
      } else {
        pattern[at] =
            static_cast<char>(((source - lowest_) * element_bytes_ + byte) / program_.lane);
      }
    }
  }
  const auto next = static_cast<uint32_t>(program_.patterns.size());
  const auto [known, is_new] = known_patterns_.try_emplace(pattern, next);
  if (is_new) std::memcpy(program_.patterns.emplace_back().bytes, pattern.data(), kWidestVector);
  add_step(lowest_, known->second, static_cast<int64_t>(at));
  pending_.clear();
  highest_ = kFill;
}

void ProgramBuilder::add_step(int64_t source, uint32_t pattern, int64_t bytes) {
  const int64_t from = source * element_bytes_, touched = std::max<int64_t>(bytes, program_.width);
  program_.steps.push_back({static_cast<uint32_t>(from), static_cast<uint32_t>(written_), pattern,
                            static_cast<uint32_t>(bytes)});
  program_.reads = std::max(program_.reads, from + touched);
  program_.writes = std::max(program_.writes, written_ + touched);
  written_ += bytes;
}

Isa choose_isa() {
  const char* const given = std::getenv("ONNXPAD_ISA");
  const std::string name = given && *given ? given : "avx512";
  if (name == "portable") return Isa::kPortable;
  if (name == "avx2") return std::min(Isa::kAvx2, best_isa());
  if (name == "avx512") return best_isa();
  throw std::invalid_argument("ONNXPAD_ISA must be portable, avx2 or avx512");
}

}  // namespace onnxpad
