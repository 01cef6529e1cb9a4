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

// Rounds one block of finite values, which starts `at` values into the run. Returns false if it is
// certain that no code is zero or the one after.
template <class L, class Fmt>
inline bool round_block(const float* values, int64_t count, float factor, int64_t at,
                        const Coded target, const Rounding rounding) {
  uint8_t* const codes = target.codes + (at >> (Fmt::kCodesInAByte - 1));
  if (!rounding.stochastic) return L::template store_nearest<Fmt>(codes, values, count, factor);
  const uint32_t seed = rounding.seed + uint32_t(at);
  L::template store_codes<Fmt>(codes, count, [=](auto lanes, int64_t i) {
    return round_scaled<Fmt, true, decltype(lanes)>(lanes.load(values + i) * factor,
                                                    seed + uint32_t(i));
  });
  return true;
}

// Encodes an E4M3 block again, as E5M2, if its values span too much. Few blocks come here.
template <class L>
[[gnu::noinline]] void widen_if_needed(const float* values, int64_t count, uint32_t amax,
                                       int64_t at, const Coded& target, const Rounding rounding) {
  if (!amax) return;
  const float least = Scalar::floats(0u - find<L, SmallestNonzero>(values, count));
  if (Scalar::floats(amax) <= least * kE4M3Span) return;
  const float scale = scales_of<E5M2>(target)[at / target.block_size] = -block_scale<E5M2>(amax);
  round_block<L, E5M2>(values, count, 1.0f / scale, at, target, rounding);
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
  find_in_blocks<L, Largest>(strip.values, size, numel, amax);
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
    prefetch(strip.next + at * strip.next_itemsize, count * strip.next_itemsize);
    if (amax[block] >= kInfinityBits) {
      std::memset(target.codes + ((strip.at + at) >> (Fmt::kCodesInAByte - 1)),
                  kIsFp8<Fmt> ? kNanCode : 0, (count - 1) / Fmt::kCodesInAByte + 1);
      continue;
    }
    const bool has_tiny =
        round_block<L, Fmt>(values, count, factor[block], strip.at + at, target, how.rounding);
    if (std::is_same_v<Fmt, E4M3> && has_tiny && target.keeps_small && !how.power_of_two)
      widen_if_needed<L>(values, count, amax[block], strip.at + at, target, how.rounding);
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
    const uint8_t* const first = codes + (at >> (Fmt::kCodesInAByte - 1));
    const float scale = Scalar::load(scales + block);
    const auto use_at = [=](auto lanes, int64_t i, auto value) { use(lanes, at + i, value); };
    if constexpr (std::is_same_v<Fmt, E4M3>) {
      if (__builtin_expect(scale < 0 && source.keeps_small, 0))
        return L::template for_decoded<E5M2>(first, count, scale * weight, use_at);
    }
    L::template for_decoded<Fmt>(first, count, scale * weight, use_at);
  });
}

}  // namespace
}  // namespace msamp
