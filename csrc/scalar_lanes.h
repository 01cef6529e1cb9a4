// One lane in plain C++: the portable path, and the tail of every vector loop.
//
// A set of lanes has a float type F, an unsigned type U, C++'s operators on both, and the
// functions below.
#pragma once

#include <cstring>

#include "formats.h"

namespace msamp {
namespace {

// Floating codes before they are packed: a magnitude, and a sign in bit 31.
template <class U>
struct Code {
  U magnitude;
  U sign;
};

struct Scalar {
  using F = float;
  using U = uint32_t;
  static constexpr int kWidth = 1;

  static U bits(F value) {
    U result;
    std::memcpy(&result, &value, sizeof result);
    return result;
  }
  static F floats(U value) {
    F result;
    std::memcpy(&result, &value, sizeof result);
    return result;
  }
  static U splat(uint32_t value) { return value; }
  static U count_from(uint32_t first) { return first; }
  static U min(U a, U b) { return a < b ? a : b; }
  static U max(U a, U b) { return a > b ? a : b; }
  static uint32_t largest(U value) { return value; }
  // Lane i gets the largest of `each(i)`.
  template <class Each>
  static U largest_of_each(Each each) {
    return each(0);
  }
  static U truncate(F value) { return static_cast<U>(static_cast<int32_t>(value)); }
  // To nearest even, for magnitudes below 2^22.
  static U round(F value) { return bits(value + 0x1.8p23f) - bits(0x1.8p23f); }
  static F sqrt(F value) { return __builtin_sqrtf(value); }
  // The steps of a Hadamard transform that lie within the lanes.
  static F hadamard(F value) { return value; }

  static U load(const uint32_t* from) { return *from; }
  static F load(const float* from) { return *from; }
  static F load(const int8_t* from) { return *from; }
  static F load(const BFloat16* from) { return floats(U{from->bits} << 16); }
  static F load(const Float16* from) {
    return widen<Float16>(from->bits & 0x7FFFu, U{from->bits} << 16);
  }
  static F load(const ByteRoot* from) { return byte_root_value<Scalar>(from->bits); }
  static F load(const ShortFloat16* from) {
    return widen<Float16>((from->bits & 0x7Fu) << 7, U{from->bits} << 24);
  }

  static void store(float* to, F value) { *to = value; }
  static void store(BFloat16* to, F value) {
    to->bits = static_cast<uint16_t>(nearest_bfloat16<Scalar>(value));
  }
  static void store(Float16* to, F value) {
    // The code after the largest finite one, which 65536 gets, is infinity.
    const U code = nearest_code<Float16, Scalar>(min(bits(value) & ~kSignBit, bits(65536.0f)));
    to->bits =
        static_cast<uint16_t>(value == value ? code | (bits(value) & kSignBit) >> 16 : 0x7E00);
  }

  // These drop the bits that do not fit. The value must be within the type's range.
  static void store_toward_zero(BFloat16* to, F value) {
    to->bits = static_cast<uint16_t>(bits(value) >> 16);
  }
  static void store_toward_zero(Float16* to, F value) {
    to->bits = static_cast<uint16_t>(float16_toward_zero(value) | (bits(value) & kSignBit) >> 16);
  }
  static void store_toward_zero(ByteRoot* to, F value) {
    to->bits = static_cast<uint8_t>(byte_root_code<Scalar>(value));
  }
  static void store_toward_zero(ShortFloat16* to, F value) {
    to->bits =
        static_cast<uint8_t>(float16_toward_zero(value) >> 7 | (bits(value) & kSignBit) >> 24);
  }

  // Calls `use(lanes, i, values)` with code * scale, for all of `count` codes.
  template <class Fmt, class Use>
  static void for_decoded(const uint8_t* codes, int64_t count, float scale, Use use) {
    for (int64_t i = 0; i < count; ++i) {
      if constexpr (Fmt::kCodesInAByte == 2) {
        const U code = codes[i / 2] >> i % 2 * 4;
        use(Scalar{}, i, widen<Fmt>(code & 7u, code << 28) * scale);
      } else {
        use(Scalar{}, i, widen<Fmt>(codes[i] & 0x7Fu, U{codes[i]} << 24) * scale);
      }
    }
  }

  // Stores `count` codes. `make(lanes, i)` gives those from i on.
  template <class Fmt, class Make>
  static void store_codes(uint8_t* to, int64_t count, Make make) {
    const auto code_at = [=](int64_t i) {
      const auto code = make(Scalar{}, i);
      return code.magnitude | (code.sign >> 31) << (8 / Fmt::kCodesInAByte - 1);
    };
    for (int64_t i = 0; i < count; i += Fmt::kCodesInAByte) {
      const U second = Fmt::kCodesInAByte == 2 && i + 1 < count ? code_at(i + 1) : 0;
      to[i / Fmt::kCodesInAByte] = static_cast<uint8_t>(code_at(i) | second << 4);
    }
  }

  // The same for integers that fit a signed byte.
  template <class Make>
  static void store_integers(uint8_t* to, int64_t count, Make make) {
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<uint8_t>(make(Scalar{}, i));
  }

  // Stores the codes nearest to values * factor, which must be within the format's range.
  // Returns false if it is certain that no magnitude got a code below two.
  template <class Fmt>
  static bool store_nearest(uint8_t* to, const float* values, int64_t count, float factor) {
    store_codes<Fmt>(to, count, [=](Scalar, int64_t i) {
      const U scaled = bits(values[i] * factor);
      return Code<U>{nearest_code<Fmt, Scalar>(scaled & ~kSignBit), scaled};
    });
    return true;
  }

 private:
  // With no random bits to carry it up, stochastic rounding goes down.
  static U float16_toward_zero(F value) {
    return stochastic_code<Float16, Scalar>(bits(value) & ~kSignBit, 0);
  }

  template <class Fmt>
  static F widen(U code, U sign) {
    // A subnormal is read as the smallest normal plus itself, which keeps float32's own slow
    // subnormals out of it.
    const bool subnormal = code < (1u << Fmt::kMantissaBits);
    const U shifted = (code << Fmt::kDroppedBits) + Fmt::kMinNormalBits;
    const U finite = bits(floats(shifted - (subnormal ? 0u : 1u << 23)) -
                          floats(subnormal ? Fmt::kMinNormalBits : 0u));
    const U special = Fmt::kHasInfinity && code == Fmt::kMaxCode + 1 ? kInfinityBits : kNanBits;
    return floats((code > Fmt::kMaxCode ? special : finite) | (sign & kSignBit));
  }
};

// Calls `body(lanes, i)` over [0, count): with `L` for whole vectors, then with `Scalar`.
template <class L, class Body>
inline void for_lanes(int64_t count, Body body) {
  const int64_t whole = count & -int64_t{L::kWidth};
  for (int64_t i = 0; i < whole; i += L::kWidth) body(L{}, i);
  for (int64_t i = whole; i < count; ++i) body(Scalar{}, i);
}

}  // namespace
}  // namespace msamp
