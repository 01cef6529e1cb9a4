// The small number formats, and rounding to them.
//
// `L` is a set of lanes (see scalar_lanes.h): the same arithmetic serves one value or a vector.
// Kernel headers use an unnamed namespace, so that the linker can never pick the AVX2 copy of an
// inline function for the portable path.
#pragma once

#include <cstdint>
#include <type_traits>

namespace msamp {
namespace {

constexpr uint32_t kSignBit = 0x80000000u;
constexpr uint32_t kInfinityBits = 0x7F800000u;
constexpr uint32_t kNanBits = 0x7FC00000u;
constexpr uint32_t kNanCode = 0x7F;  // NaN in both FP8 formats.

template <int MantissaBits, int Bias>
struct Layout {
  static constexpr int kMantissaBits = MantissaBits;
  static constexpr int kDroppedBits = 23 - MantissaBits;  // Of float32's mantissa.
  static constexpr uint32_t kMinNormalBits = uint32_t{128 - Bias} << 23;
  static constexpr int kCodesInAByte = 1;
  static constexpr int64_t kUsualBlock = 128;
  using Scale = float;
};

// S.EEEE.MMM: no infinity, and S.1111.111 is NaN.
struct E4M3 : Layout<3, 7> {
  static constexpr float kMax = 448.0f;
  static constexpr uint32_t kMaxCode = 0x7E;
  static constexpr bool kHasInfinity = false;
};

// S.EEEEE.MM: the upper byte of a float16.
struct E5M2 : Layout<2, 15> {
  static constexpr float kMax = 57344.0f;
  static constexpr uint32_t kMaxCode = 0x7B;
  static constexpr bool kHasInfinity = true;
};

// S.EEEEE.MMMMMMMMMM
struct Float16 : Layout<10, 15> {
  static constexpr uint32_t kMaxCode = 0x7BFF;
  static constexpr bool kHasInfinity = true;
  uint16_t bits;
};

// The upper half of a float32.
struct BFloat16 {
  uint16_t bits;
};

// S.EE.M: every code is finite. A byte has two, the first in its low half.
struct E2M1 : Layout<1, 1> {
  static constexpr float kMax = 6.0f;
  static constexpr uint32_t kMaxCode = 7;
  static constexpr bool kHasInfinity = false;
  static constexpr int kCodesInAByte = 2;
  static constexpr int64_t kUsualBlock = 32;
  using Scale = BFloat16;
};

// Two's complement. Its magnitudes are rounded as the subnormals of a floating format would be.
struct Int8 : Layout<7, -6> {
  static constexpr float kMax = 127.0f;
};

// An `Int8` code that stands for about its fourth power: see msamp/_kernels/blocks.py.
struct Tapered {
  static constexpr float kMax = 124.0f;
  static constexpr uint32_t kShift = 0x3F800000u - ((127u - 21) << 23 >> 2);

  // The integer to round a number to, and the number that an integer stands for.
  template <class L>
  static typename L::F root(typename L::F number) {
    const auto bits = L::bits(number);
    return L::floats((((bits & ~kSignBit) >> 2) + kShift) | (bits & kSignBit));
  }
  template <class L>
  static typename L::F power(typename L::F code) {
    const auto bits = L::bits(code);
    return L::floats(bits == 0 ? bits : (bits - kShift) << 2 | (bits & kSignBit));
  }
};

// How many times its smallest magnitude a block's largest may be: see msamp/_kernels/coded.py.
constexpr float kE4M3Span = 3e5f, kRotatedSpan = 1024.0f;

template <class Fmt>
constexpr bool kIsFp8 = std::is_same_v<Fmt, E4M3> || std::is_same_v<Fmt, E5M2>;

// A finite E4M3 code, read as a float16 without its highest exponent bit and its seven lowest bits.
// That number is the code's value / 256.
struct ShortFloat16 {
  uint8_t bits;
};

// EEEE.MMMM, for the root of Adam's second moment: 2^E * (1 + M / 16), but the code 0 is zero.
struct ByteRoot {
  static constexpr int kDroppedBits = 19;
  static constexpr uint32_t kOneBits = 0x3F800000u;
  static constexpr uint32_t kMinNormalBits = kOneBits + (1u << kDroppedBits);
  uint8_t bits;
};

template <class L>
inline typename L::F byte_root_value(typename L::U code) {
  return L::floats(code == 0 ? code : (code << ByteRoot::kDroppedBits) + ByteRoot::kOneBits);
}

// Rounds toward zero. The value is zero, or within the range.
template <class L>
inline typename L::U byte_root_code(typename L::F value) {
  const auto one = L::splat(ByteRoot::kOneBits);
  return (L::max(L::bits(value), one) - one) >> ByteRoot::kDroppedBits;
}

// Chris Wellons's lowbias32 hash, as a counter-based random stream.
template <class U>
constexpr U random_bits(U counter) {
  counter = (counter ^ (counter >> 16)) * 0x7FEB352Du;
  counter = (counter ^ (counter >> 15)) * 0x846CA68Bu;
  return counter ^ (counter >> 16);
}

// The power of two that fixes the spacing of `Fmt` around a magnitude, as float32 bits.
template <class Fmt, class L>
inline typename L::U binade(typename L::U magnitude) {
  return L::max(magnitude & kInfinityBits, L::splat(Fmt::kMinNormalBits));
}

// Rounds an in-range magnitude to nearest even by adding an anchor, next to which float32 has the
// format's spacing. The sum's exponent tells the binade, and its low bits count the steps in it.
template <class Fmt, class L>
inline typename L::U anchored(typename L::U magnitude) {
  const auto anchor = binade<Fmt, L>(magnitude) + (uint32_t{Fmt::kDroppedBits} << 23);
  return L::bits(L::floats(magnitude) + L::floats(anchor));
}

// `anchored` of zero.
template <class Fmt>
constexpr uint32_t kLowestAnchor = Fmt::kMinNormalBits + (uint32_t{Fmt::kDroppedBits} << 23);

// The code nearest to an in-range magnitude, ties to even.
template <class Fmt, class L>
inline typename L::U nearest_code(typename L::U magnitude) {
  const auto sum = anchored<Fmt, L>(magnitude) - kLowestAnchor<Fmt>;
  return (sum >> Fmt::kDroppedBits) + (sum & 0xFFFFu);
}

// One of the two codes around an in-range magnitude, the nearer one the likelier.
template <class Fmt, class L>
inline typename L::U stochastic_code(typename L::U magnitude, typename L::U random) {
  const auto exponent = binade<Fmt, L>(magnitude);
  const auto to_fixed_point = L::floats((uint32_t{2 * 127 + 23} << 23) - exponent);
  const auto fixed_point = L::truncate(L::floats(magnitude) * to_fixed_point);
  const auto steps = (fixed_point + (random >> (32 - Fmt::kDroppedBits))) >> Fmt::kDroppedBits;
  return steps + ((exponent - Fmt::kMinNormalBits) >> Fmt::kDroppedBits);
}

// The upper 16 bits of a float32, rounded to nearest even. NaN stays NaN.
template <class L>
inline typename L::U nearest_bfloat16(typename L::F value) {
  const auto bits = L::bits(value);
  const auto rounded = (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
  return value == value ? rounded : L::splat(kNanBits >> 16);
}

}  // namespace
}  // namespace msamp
