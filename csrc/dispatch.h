// Chooses the instruction set at run time, and shares a job among threads.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "kernels.h"

namespace msamp {

// The instruction sets that this processor runs, the fastest first.
std::vector<std::string> instruction_sets();

// Throws std::invalid_argument unless `name` is one of `instruction_sets()`.
const Kernels& kernels_for(const std::string& name);

// Cuts [0, count) into a share for each thread, and calls `body(begin, end, tile)` on each. A tile
// has room for three strips of blocks of `block_size`.
template <class Body>
void in_parallel(int64_t count, int64_t block_size, int threads, Body body) {
  constexpr int64_t kValuesWorthAThread = 32768;
  const int64_t shares = std::clamp<int64_t>(count / kValuesWorthAThread, 1, threads);
  // Whole cache lines, for aligned loads and to keep the threads apart. They are aligned by hand,
  // since glibc often cannot reuse a freed block for an aligned one, and the heap would grow.
  constexpr int64_t kLine = 16;
  const int64_t strip = (std::max(std::min(block_size, count), kStripValues) + kLine - 1) & -kLine;
  const int64_t values = 3 * strip;
  const std::unique_ptr<float[]> room(new float[shares * values + kLine]);
  const uintptr_t offset = reinterpret_cast<uintptr_t>(room.get()) / sizeof(float) % kLine;
  float* const tiles = room.get() + (kLine - offset);
#pragma omp parallel for num_threads(shares) if (shares > 1)
  for (int64_t share = 0; share < shares; ++share) {
    body(count * share / shares, count * (share + 1) / shares, tiles + share * values);
  }
}

// Runs `kernel` on those blocks of a run of `count` values that start in [begin, end).
template <class Job>
void run_blocks(void (*kernel)(const Job&, int64_t, int64_t, float*), const Job& job, int64_t count,
                int64_t block_size, int64_t begin, int64_t end, float* tile) {
  const auto next_start = [=](int64_t at) {
    return at <= 0 ? 0 : std::min(count, ((at - 1) / block_size + 1) * block_size);
  };
  if (next_start(begin) < next_start(end)) kernel(job, next_start(begin), next_start(end), tile);
}

// Runs `kernel` over [0, count), giving each thread whole blocks.
template <class Job>
void run(void (*kernel)(const Job&, int64_t, int64_t, float*), const Job& job, int64_t count,
         int64_t block_size, int threads) {
  in_parallel(count, block_size, threads, [&](int64_t begin, int64_t end, float* tile) {
    run_blocks(kernel, job, count, block_size, begin, end, tile);
  });
}

}  // namespace msamp
