// What the kernels of all formats share: strips of values, their blocks, and a block's scale.
#pragma once

#include <cfloat>

#include "kernels.h"
#include "scalar_lanes.h"

namespace msamp {
namespace {

template <class Body>
inline void with_values(Values values, Body body) {
  switch (values.dtype) {
    case Dtype::kFloat32:
      return body(static_cast<float*>(values.data));
    case Dtype::kBFloat16:
      return body(static_cast<BFloat16*>(values.data));
    case Dtype::kFloat16:
      return body(static_cast<Float16*>(values.data));
  }
}

inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// Asks for memory that is needed soon, so that the bus does not idle while we compute. The address
// is an integer because it may lie past the end of the tensor.
inline void prefetch(uintptr_t address, int64_t bytes) {
#pragma GCC unroll 4
  for (int64_t at = 0; at < bytes; at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + at));
  }
}

// Calls `body(block, at, count)` for the part of each block that lies in [begin, end).
template <class Body>
inline void for_blocks(int64_t block_size, int64_t begin, int64_t end, Body body) {
  for (int64_t block = begin / block_size, at = begin; at < end; ++block) {
    const int64_t stop = smaller((block + 1) * block_size, end);
    body(block, at, stop - at);
    at = stop;
  }
}

// What a block is searched for: the largest `of(bits)` among its values. Magnitudes are compared as
// integers, so that NaN beats infinity, where a float comparison would drop it.
struct Largest {
  template <class U>
  static U of(U bits) {
    return bits & ~kSignBit;
  }
};

struct Smallest {
  template <class U>
  static U of(U bits) {
    return ~bits & ~kSignBit;
  }
};

// Zero if there is none, and otherwise minus its bits.
struct SmallestNonzero {
  template <class U>
  static U of(U bits) {
    return 0u - (bits & ~kSignBit);
  }
};

template <class L, class Key>
inline typename L::U best_of_four(const float* values) {
  const auto key = [=](int i) { return Key::of(L::bits(L::load(values + i * L::kWidth))); };
  return L::max(L::max(key(0), key(1)), L::max(key(2), key(3)));
}

template <class L, class Key>
inline uint32_t find(const float* values, int64_t count) {
  constexpr int kStep = 4 * L::kWidth;
  auto best = L::splat(0);
  const int64_t whole = L::kWidth > 1 ? count & -int64_t{kStep} : 0;
  for (int64_t i = 0; i < whole; i += kStep) best = L::max(best, best_of_four<L, Key>(values + i));
  uint32_t found = L::largest(best);
  for (int64_t i = whole; i < count; ++i)
    found = Scalar::max(found, Key::of(Scalar::bits(values[i])));
  return found;
}

template <class L>
inline uint32_t amax_bits(const float* values, int64_t count) {
  return find<L, Largest>(values, count);
}

// The same for each block of a strip. A set of lanes finishes as many blocks at once.
template <class L, class Key>
inline void find_in_blocks(const float* values, int64_t size, int64_t count, uint32_t* found) {
  int64_t at = 0;
  for (; L::kWidth > 1 && size % (4 * L::kWidth) == 0 && at + L::kWidth * size <= count;
       at += L::kWidth * size) {
    const auto each = L::largest_of_each([=](int block) {
      const float* const first = values + at + block * size;
      auto best = best_of_four<L, Key>(first);
      for (int64_t i = 4 * L::kWidth; i < size; i += 4 * L::kWidth)
        best = L::max(best, best_of_four<L, Key>(first + i));
      return best;
    });
    std::memcpy(found, &each, sizeof each);
    found += L::kWidth;
  }
  for (; at < count; at += size) *found++ = find<L, Key>(values + at, smaller(size, count - at));
}

// Just under float32's limit, which leaves an average room for its rounding errors.
constexpr float kDecodedCeiling = 0x1.ff8p127f;

// The scale that maps a block's amax to the format's largest value, or NaN for a non-finite one.
template <class Fmt>
inline float block_scale(uint32_t amax) {
  // The floor keeps 1 / scale finite.
  const float scale = Scalar::floats(Scalar::min(amax, Scalar::bits(kDecodedCeiling))) / Fmt::kMax;
  const uint32_t floored = Scalar::max(Scalar::bits(scale), Scalar::bits(FLT_MIN));
  return Scalar::floats(amax < kInfinityBits ? floored : kNanBits);
}

// The code for `scaled`, saturating. `index` is the value's place in the random stream.
template <class Fmt, bool Stochastic, class L>
inline Code<typename L::U> round_scaled(typename L::F scaled, uint32_t index) {
  const auto magnitude = L::min(L::bits(scaled) & ~kSignBit, L::splat(Scalar::bits(Fmt::kMax)));
  if constexpr (Stochastic) {
    return {stochastic_code<Fmt, L>(magnitude, random_bits(L::count_from(index))), L::bits(scaled)};
  } else {
    return {nearest_code<Fmt, L>(magnitude), L::bits(scaled)};
  }
}

template <class Fmt>
inline typename Fmt::Scale* scales_of(const Coded& coded, int64_t row = 0) {
  return reinterpret_cast<typename Fmt::Scale*>(static_cast<uint8_t*>(coded.scales) +
                                                row * coded.scales_stride);
}

// How blocks get new scales and codes.
struct Encoding {
  Rounding rounding;
  bool power_of_two;
  bool float16;
  bool fits = false;  // See msamp/_kernels/two_bits.py.

  // The bits of the amax above which a block is large: see msamp/_kernels/coded.py.
  uint32_t large() const { return Scalar::bits(float16 ? 0x1p14f : 0x1p126f); }
};

// Values [at, at + count) of a run, widened to float32 and small enough to stay in the L1 cache.
struct Strip {
  const float* values;
  int64_t at;
  int64_t count;
  uintptr_t next = 0;  // Where the next strip comes from, for `prefetch`.
  int64_t next_itemsize = 0;
};

// Calls `body(block_size, count)`. For a full strip of the usual blocks these are constants, which
// lets the compiler unroll every loop.
template <class Fmt, class Body>
inline void with_sizes(int64_t block_size, int64_t count, Body body) {
  constexpr int64_t kFull = strip_size(Fmt::kUsualBlock);
  if (block_size == Fmt::kUsualBlock && count == kFull) {
    body(std::integral_constant<int64_t, Fmt::kUsualBlock>{},
         std::integral_constant<int64_t, kFull>{});
  } else {
    body(block_size, count);
  }
}

// The length of the block that starts `at` values into such a strip.
inline int64_t block_length(int64_t size, int64_t count, int64_t at) {
  return smaller(size, count - at);
}
template <int64_t Size, class Count>
constexpr int64_t block_length(std::integral_constant<int64_t, Size>, Count, int64_t) {
  return Size;
}

// Returns values as a strip: in `tile`, unless they are float32 already.
template <class L>
Strip load_strip(Values values, int64_t at, int64_t count, float* tile) {
  Strip strip{tile, at, count};
  with_values(values, [&](const auto* all) {
    const auto* const from = all + at;
    strip.next = reinterpret_cast<uintptr_t>(from + count);
    strip.next_itemsize = sizeof *from;
    if (values.dtype == Dtype::kFloat32) {
      strip.values = static_cast<const float*>(values.data) + at;
    } else {
      for_lanes<L>(count,
                   [=](auto lanes, int64_t i) { lanes.store(tile + i, lanes.load(from + i)); });
    }
  });
  return strip;
}

}  // namespace
}  // namespace msamp
