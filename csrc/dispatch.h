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

// Runs `kernel` over [0, count), giving each thread whole blocks and a tile of its own.
template <class Job>
void run(void (*kernel)(const Job&, int64_t, int64_t, float*), const Job& job, int64_t count,
         int64_t block_size, int threads) {
  constexpr int64_t kValuesWorthAThread = 32768;
  if (count == 0) return;
  block_size = std::min(block_size, count);
  const int64_t blocks = (count + block_size - 1) / block_size;
  const int64_t shares =
      std::max<int64_t>(1, std::min({int64_t{threads}, blocks, count / kValuesWorthAThread}));
  // Whole cache lines, for aligned loads and to keep the threads apart.
  struct alignas(64) Line {
    float values[16];
  };
  const int64_t lines = (std::max(block_size, kStripValues) + 15) / 16;
  const std::unique_ptr<Line[]> tiles(new Line[shares * lines]);
#pragma omp parallel for num_threads(shares) if (shares > 1)
  for (int64_t share = 0; share < shares; ++share) {
    const int64_t begin = blocks * share / shares * block_size;
    const int64_t end = std::min(count, blocks * (share + 1) / shares * block_size);
    kernel(job, begin, end, reinterpret_cast<float*>(&tiles[share * lines]));
  }
}

}  // namespace msamp
