// The rotation of the int8 format. msamp/_kernels/rotation.py defines and explains it.
#pragma once

#include "strips.h"

namespace msamp {
namespace {

// The signs, and the same over 128, which saves the usual block a multiplication.
struct Signs {
  alignas(64) float of_one[kStripValues] = {};
  alignas(64) float for_128[128] = {};

  constexpr Signs() {
    for (uint32_t i = 0; i < kStripValues; ++i) of_one[i] = random_bits(0x5EEDu + i) >> 31 ? -1 : 1;
    for (uint32_t i = 0; i < 128; ++i) for_128[i] = of_one[i] / 128;
  }
};

constexpr Signs kSigns;

// One step of the transform, between values that lie `step` apart. With `Two`, the next one too.
template <class L, bool Two, class Read, class Write>
inline void hadamard_steps(int64_t size, int64_t step, Read read, Write write) {
#pragma GCC unroll 4
  for (int64_t first = 0; first < size; first += (Two ? 4 : 2) * step) {
#pragma GCC unroll 4
    for (int64_t i = first; i < first + step; i += L::kWidth) {
      const auto a = read(i), b = read(i + step);
      if constexpr (Two) {
        const auto c = read(i + 2 * step), d = read(i + 3 * step);
        write(i, (a + b) + (c + d));
        write(i + step, (a - b) + (c - d));
        write(i + 2 * step, (a + b) - (c + d));
        write(i + 3 * step, (a - b) - (c - d));
      } else {
        write(i, a + b);
        write(i + step, a - b);
      }
    }
  }
}

// Transforms the values `read(i)`, and calls `write(i, result)`. `room` holds a block.
template <class L, class Read, class Write>
inline void hadamard(int64_t size, Read read, float* room, Write write) {
  const auto start = [=](int64_t i) { return L::hadamard(read(i)); };
  const auto load = [=](int64_t i) { return L::load(room + i); };
  const auto store = [=](int64_t i, auto value) { L::store(room + i, value); };
  constexpr int64_t kDone = 4 * L::kWidth;
  if (size == 128 && kDone == 32) {  // The usual case, unrolled.
    hadamard_steps<L, true>(128, L::kWidth, start, store);
    return hadamard_steps<L, true>(128, kDone, load, write);
  }
  hadamard_steps<L, true>(size, L::kWidth, start, store);
  for (int64_t step = kDone; step < size; step *= 2)
    hadamard_steps<L, false>(size, step, load, store);
  for (int64_t i = 0; i < size; i += L::kWidth) write(i, load(i));
}

// Writes a block's rotation to `rotated`, and returns the bits of its amax.
template <class L>
inline uint32_t rotate(const float* values, int64_t size, float* rotated) {
  const float shrink = 1.0f / float(size);
  auto amax = L::splat(0);
  const auto read = [=](int64_t i) {
    return L::load(values + i) *
           (size == 128 ? L::load(kSigns.for_128 + i) : L::load(kSigns.of_one + i) * shrink);
  };
  hadamard<L>(size, read, rotated, [=, &amax](int64_t i, auto value) {
    amax = L::max(amax, L::bits(value) & ~kSignBit);
    L::store(rotated + i, value);
  });
  return L::largest(amax);
}

// Calls `write(i, values)` with what was rotated to `read(i)`.
template <class L, class Read, class Write>
inline void unrotate(int64_t size, Read read, float* room, Write write) {
  hadamard<L>(size, read, room,
              [=](int64_t i, auto value) { write(i, value * L::load(kSigns.of_one + i)); });
}

}  // namespace
}  // namespace msamp
