// Runs the GPU kernel on the host, one thread after another.
#pragma once

#include <limits>

#include "gpu_kernel.h"

namespace onnxpad::gpu {

template <class Kernel>
void run_block(Kernel*, const Plan& plan, unsigned block, const void* x, void* y) {
  using Word = typename Kernel::Word;
  using Index = typename Kernel::Index;
  // Shared memory holds anything at first. To read at this offset is fatal.
  std::vector<Index> table(Kernel::kHasTable ? kTableSize : 0, std::numeric_limits<Index>::max());
  for (unsigned thread = 0; Kernel::kHasTable && thread < kThreads; ++thread) {
    Kernel(plan, block, thread, table.data()).fill_table();
  }
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    Kernel(plan, block, thread, table.data())
        .copy(static_cast<const Word*>(x), static_cast<Word*>(y), Kernel::fill_of(plan));
  }
}

// From the last block down to `first`, so that a block which spills into the next one spoils it.
inline void run_on_host(const Plan& plan, const void* x, void* y, unsigned first = 0) {
  choose_kernel(plan, [&](auto* kernel) {
    for (unsigned block = plan.blocks; block-- > first;) run_block(kernel, plan, block, x, y);
  });
}

}  // namespace onnxpad::gpu
