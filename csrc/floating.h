// Encode and decode for the floating formats: E4M3, E5M2 and E2M1.
#pragma once

#include "strips.h"

namespace msamp {
namespace {

// Rounds a scale up to a power of two, as `power_of_two_scale` does. NaN stays NaN.
template <class Fmt>
inline float power_of_two_above(float scale) {
  const uint32_t least = Scalar::bits(scale * Fmt::kMax / Fmt::kMax);
  const uint32_t power = (Scalar::max(least, Scalar::bits(FLT_MIN)) + 0x007FFFFFu) & kInfinityBits;
  return scale == scale ? Scalar::floats(power) : scale;
}

// Encodes a strip of whole blocks, with a new scale for each. Taking the blocks through each step
// together lets their reductions and divisions overlap.
template <class L, class Fmt, class Size, class Count>
[[gnu::flatten]] void encode_sized(const Strip strip, const Coded target, const Encoding how,
                                   Size size, Count numel) {
  auto* const scales = scales_of<Fmt>(target) + strip.at / size;
  const int64_t blocks = (numel - 1) / size + 1;
  uint32_t amax[kStripBlocks];
  float factor[kStripBlocks];
  block_amaxes<L>(strip.values, size, numel, amax);
  for (int64_t block = 0; block < blocks; ++block) {
    float scale = block_scale<Fmt>(amax[block]);
    if constexpr (kIsFp8<Fmt>) {
      if (how.power_of_two) scale = power_of_two_above<Fmt>(scale);
      scales[block] = scale;
    } else {
      const uint32_t up = amax[block] > how.large() ? 0 : 0xFFFFu;
      scale = Scalar::floats((Scalar::bits(scale) + up) & ~0xFFFFu);
      Scalar::store_toward_zero(scales + block, scale);
    }
    factor[block] = 1.0f / scale;
  }
  for (int64_t block = 0, at = 0; at < numel; ++block, at += size) {
    const int64_t count = block_length(size, numel, at);
    const float* const values = strip.values + at;
    uint8_t* const codes = target.codes + ((strip.at + at) >> (Fmt::kCodesInAByte - 1));
    prefetch(strip.next + at * strip.next_itemsize, count * strip.next_itemsize);
    if (amax[block] >= kInfinityBits) {
      std::memset(codes, kIsFp8<Fmt> ? kNanCode : 0, (count - 1) / Fmt::kCodesInAByte + 1);
    } else if (!how.rounding.stochastic) {
      L::template store_nearest<Fmt>(codes, values, count, factor[block]);
    } else {
      const uint32_t seed = how.rounding.seed + uint32_t(strip.at + at);
      L::template store_codes<Fmt>(codes, count, [=, by = factor[block]](auto lanes, int64_t i) {
        return round_scaled<Fmt, true, decltype(lanes)>(lanes.load(values + i) * by,
                                                        seed + uint32_t(i));
      });
    }
  }
}

template <class L, class Fmt>
inline void encode_strip(Fmt, const Strip strip, const Coded target, const Encoding how) {
  with_sizes<Fmt>(target.block_size, strip.count, [&](auto size, auto numel) {
    encode_sized<L, Fmt>(strip, target, how, size, numel);
  });
}

// Encodes FP8 with the scales that the target has. They cannot show an overflow, so the codes do.
template <class L, class Fmt, bool Stochastic>
void encode_with_scales(const Strip strip, const Coded target, uint32_t seed) {
  prefetch(strip.next, strip.count * strip.next_itemsize);
  const auto encode_block = [=](int64_t block, int64_t at, int64_t count) {
    const float* const values = strip.values + (at - strip.at);
    const float factor = 1.0f / scales_of<Fmt>(target)[block];
    L::template store_codes<Fmt>(target.codes + at, count, [=](auto lanes, int64_t i) {
      using V = decltype(lanes);
      const auto value = V::load(values + i), scaled = value * factor;
      auto code = round_scaled<Fmt, Stochastic, V>(scaled, seed + uint32_t(at + i));
      const auto infinite = (V::bits(value) & ~kSignBit) == kInfinityBits;
      code.magnitude = infinite ? V::splat(Fmt::kMaxCode + 1) : code.magnitude;
      code.magnitude = scaled == scaled ? code.magnitude : V::splat(kNanCode);
      code.sign = scaled == scaled ? code.sign : V::splat(0);
      return code;
    });
  };
  for_blocks(target.block_size, strip.at, strip.at + strip.count, encode_block);
}

template <class L, class Fmt>
void encode_strip_with_scales([[maybe_unused]] const Strip strip,
                              [[maybe_unused]] const Coded target,
                              [[maybe_unused]] const Rounding rounding) {
  if constexpr (kIsFp8<Fmt>) {
    const auto encode =
        rounding.stochastic ? encode_with_scales<L, Fmt, true> : encode_with_scales<L, Fmt, false>;
    encode(strip, target, rounding.seed);
  }
}

// Calls `use(lanes, at, values)` with the first row's values [begin, end), times `weight`.
template <class L, class Fmt, class Use>
inline void for_row(Fmt, const Coded source, float weight, int64_t begin, int64_t end, Use use) {
  const uint8_t* const codes = source.codes;
  const auto* const scales = scales_of<Fmt>(source);
  for_blocks(source.block_size, begin, end, [=](int64_t block, int64_t at, int64_t count) {
    L::template for_decoded<Fmt>(
        codes + (at >> (Fmt::kCodesInAByte - 1)), count, Scalar::load(scales + block) * weight,
        [=](auto lanes, int64_t i, auto value) { use(lanes, at + i, value); });
  });
}

}  // namespace
}  // namespace msamp
