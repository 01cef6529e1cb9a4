// Adam's moments in four bits, which msamp/_kernels/moments.py defines. A block is unpacked first.
#pragma once

#include "strips.h"

namespace msamp {
namespace {

// The first moment: a whole number from -7 to 7.
struct Seventh {
  static constexpr float kMax = 7.0f;
  static float value(int code) { return float((code ^ 8) - 8); }
};

// The second: zero, or a power of two up to 2^14.
struct Power {
  static constexpr float kMax = 0x1p14f;
  static float value(int code) { return Scalar::floats(code ? (code + 126u) << 23 : 0); }
};

template <class T>
constexpr bool kNibbles = std::is_same_v<T, Seventh> || std::is_same_v<T, Power>;

template <class T, class Count>
inline void unpack_nibbles(const uint8_t* __restrict codes, Count count, float* __restrict values) {
  for (int64_t i = 0; i < (count + 1) / 2; ++i)
    values[2 * i] = T::value(codes[i] & 15), values[2 * i + 1] = T::value(codes[i] >> 4);
}

// Stores the lowest four bits of `make(lanes, i)`.
template <class L, class Count, class Make>
inline void pack_nibbles(uint8_t* codes, Count count, Make make) {
  uint8_t bytes[kMomentBlock + 1];
  L::store_integers(bytes, count, make);
  bytes[count] = 0;
  for (int64_t i = 0; i < (count + 1) / 2; ++i)
    codes[i] = uint8_t((bytes[2 * i] & 15) | bytes[2 * i + 1] << 4);
}

}  // namespace
}  // namespace msamp
