// Encode and decode for the int2 format, which msamp/_kernels/two_bits.py defines and explains.
//
// `L::Shorts` holds a block as 16-bit integers. `PlainShorts` is that for any processor.
#pragma once

#include <array>
#include <cmath>

#include "strips.h"

namespace msamp {
namespace {

struct Int2 {
  using Scale = float;
  static constexpr float kMax = 255.0f;
  static constexpr int64_t kUsualBlock = 128;
  static constexpr int kBytes = 32, kLow = 3, kHigh = 10, kShift = 4, kSecondSigns = 2048;
  static constexpr float kRotatedLimit = 0.0867919921875f, kPlainLimit = 0.052978515625f;
};

// Each key has two windows on these signs.
inline const int16_t* sign_sequence() {
  static const auto signs = [] {
    std::array<int16_t, 2 * Int2::kSecondSigns> all;
    for (uint32_t i = 0; i < all.size(); ++i) all[i] = random_bits(i) >> 31 ? -1 : 1;
    return all;
  }();
  return signs.data();
}

// Of a block's magnitudes: their sum, and the sum of those over a limit.
struct Totals {
  int32_t all, upper;
};

struct PlainShorts {
  int16_t at[128];

  static PlainShorts rounded(const float* values, float factor) {
    PlainShorts block;
    for (int i = 0; i < 128; ++i) block.at[i] = int16_t(Scalar::round(values[i] * factor));
    return block;
  }
  static PlainShorts unpacked(const uint8_t* codes, int low, int high) {
    PlainShorts block;
    for (int i = 0; i < 128; ++i) {
      const int code = codes[i % 16 * 2 + i / 64] >> (i / 16 % 4 * 2);
      block.at[i] = int16_t((code & 1 ? high : low) * (1 - (code & 2)));
    }
    return block;
  }

  // False if the values that these were rounded from cannot have had such a run.
  bool may_have_zero_run() const { return true; }
  void flip(const int16_t* signs) {
    for (int i = 0; i < 128; ++i) at[i] = int16_t(at[i] * signs[i]);
  }
  void shift(int bits) {
    for (int16_t& each : at) each = int16_t((each + (1 << bits) / 2) >> bits);
  }
  // A Hadamard transform, after which the highest and lowest three bits of an index are swapped.
  void mix() {
    for (int step = 1; step < 128; step *= 2) {
      for (int first = 0; first < 128; first += 2 * step) {
        for (int i = first; i < first + step; ++i) {
          const int low = at[i], high = at[i + step];
          at[i] = int16_t(low + high), at[i + step] = int16_t(low - high);
        }
      }
    }
    const PlainShorts old = *this;
    for (int i = 0; i < 128; ++i) at[i] = old.at[(i & 7) << 4 | (i & 8) | i >> 4];
  }
  int32_t energy() const {
    int32_t total = 0;
    for (const int each : at) total += each * each;
    return total;
  }
  Totals pack(int limit, uint8_t* codes) const {
    Totals totals{};
    std::memset(codes, 0, Int2::kBytes);
    for (int i = 0; i < 128; ++i) {
      const int magnitude = std::abs(at[i]), upper = magnitude > limit;
      totals.all += magnitude, totals.upper += upper * magnitude;
      codes[i % 16 * 2 + i / 64] |= (upper + 2 * (at[i] < 0)) << (i / 16 % 4 * 2);
    }
    return totals;
  }
  template <class Use>
  void for_floats(float factor, Use use) const {
    for (int i = 0; i < 128; ++i) use(Scalar{}, i, float(at[i]) * factor);
  }
};

template <class L>
struct ShortsOf {
  using Type = PlainShorts;
};

[[gnu::noinline]] inline bool has_zero_run(const float* values) {
  bool found = false;
  for (int run = 0; run < 128; run += 8) {
    uint32_t bits = 0;
    for (int i = 0; i < 8; ++i) bits |= Scalar::bits(values[run + i]);
    found |= !(bits << 1);
  }
  return found;
}

inline int upper_count(const uint8_t* codes) {
  uint64_t words[4];
  std::memcpy(words, codes, sizeof words);
  int count = 0;
  for (const uint64_t each : words) count += __builtin_popcountll(each & 0x5555555555555555u);
  return count;
}

inline int limit_of(int32_t energy, float share) { return int(std::sqrt(float(energy)) * share); }

// Writes a plain block's codes, and returns its scale.
template <class L>
[[gnu::noinline]] float encode_plain(const float* values, uint32_t amax, float unit, uint32_t seed,
                                     bool fits, uint8_t* codes) {
  using Shorts = typename ShortsOf<L>::Type;
  if (!amax || amax >= kInfinityBits) {
    std::memset(codes, 0, Int2::kBytes);
    return amax ? unit : 0.0f;
  }
  const float factor = 1.0f / unit;
  if (fits) {
    const Shorts whole = Shorts::rounded(values, factor);
    const Totals kept = whole.pack(limit_of(whole.energy(), Int2::kPlainLimit), codes);
    return float(kept.upper) / float(Scalar::max(upper_count(codes), 1)) * unit;
  }
  float chosen[128];
  for_lanes<L>(128, [&](auto lanes, int64_t i) {
    const auto scaled = lanes.bits(lanes.load(values + i) * factor);
    // These 16 random bits, as a float between 2^16 and 2^17.
    const auto chance = random_bits(lanes.count_from(seed + uint32_t(i))) >> 16 << 7 | 0x47800000u;
    const auto least = (lanes.floats(chance) - 0x1p16f) * (Int2::kMax / 0x1p16f);
    const auto one = (scaled & kSignBit) | Scalar::bits(1.0f);
    lanes.store(chosen + i,
                lanes.floats(lanes.floats(scaled & ~kSignBit) > least ? one : lanes.splat(0)));
  });
  Shorts::rounded(chosen, 1.0f).pack(0, codes);
  return Scalar::floats(Scalar::min(amax, Scalar::bits(kDecodedCeiling)));
}

// Taking a strip's blocks through each step together lets their reductions and divisions overlap.
template <class L>
[[gnu::flatten]] void encode_whole_blocks(const Strip strip, const Coded target,
                                          const Encoding how) {
  using Shorts = typename ShortsOf<L>::Type;
  constexpr int kMost = kStripValues / 128;
  const int64_t blocks = strip.count / 128;
  uint8_t* const codes = target.codes + strip.at / 4;
  float* const scales = scales_of<Int2>(target) + strip.at / 128;
  const int16_t* const signs = sign_sequence();
  uint32_t amax[kMost] = {}, key[kMost];
  float unit[kMost], factor[kMost];
  bool is_plain[kMost];
  Shorts rotated[kMost];
  int limit[kMost];
  int32_t energy[kMost] = {};
  Totals totals[kMost] = {};
  const uint32_t seed = how.rounding.seed + uint32_t(strip.at);
  find_in_blocks<L, Largest>(strip.values, 128, strip.count, amax);
  for (int block = 0; block < kMost; ++block) {
    factor[block] = 1.0f / (unit[block] = block_scale<Int2>(amax[block]));
    key[block] = random_bits(seed + 128u * block) >> 16;
  }
  for (int64_t block = 0; block < blocks; ++block) {
    const float* const values = strip.values + 128 * block;
    prefetch(strip.next + 128 * block * strip.next_itemsize, 128 * strip.next_itemsize);
    is_plain[block] = amax[block] > how.large() || values[0] == 0 || values[127] == 0;
    if (is_plain[block]) continue;
    Shorts numbers = Shorts::rounded(values, factor[block]);
    if ((is_plain[block] = numbers.may_have_zero_run() && has_zero_run(values))) continue;
    numbers.flip(signs + (key[block] & 1023));
    numbers.mix();
    numbers.shift(Int2::kShift);
    numbers.flip(signs + Int2::kSecondSigns + (key[block] >> 6));
    numbers.mix();
    energy[block] = numbers.energy();
    rotated[block] = numbers;
  }
  for (int block = 0; block < kMost; ++block)
    limit[block] = limit_of(energy[block], Int2::kRotatedLimit);
  for (int64_t block = 0; block < blocks; ++block) {
    if (!is_plain[block]) totals[block] = rotated[block].pack(limit[block], codes + 32 * block);
  }
  for (int64_t block = 0; block < blocks; ++block) {
    if (is_plain[block]) {
      scales[block] = encode_plain<L>(strip.values + 128 * block, amax[block], unit[block],
                                      seed + 128u * uint32_t(block), how.fits, codes + 32 * block);
      continue;
    }
    constexpr int kLow = Int2::kLow, kHigh = Int2::kHigh;
    const auto [all, upper] = totals[block];
    const int32_t dot = kLow * all + (kHigh - kLow) * upper;
    const int32_t squares = how.fits ? 128 * kLow * kLow + (kHigh * kHigh - kLow * kLow) *
                                                               upper_count(codes + 32 * block)
                                     : 0;
    const float ratio =
        how.fits ? float(dot) / float(squares) : float(energy[block]) / float(dot ? dot : 1);
    const uint32_t scale = Scalar::bits(ratio * ((1 << Int2::kShift) / 0x1p14f) * unit[block]);
    scales[block] = Scalar::floats(((scale + 0x8000) & ~0xFFFFu) | key[block] | kSignBit);
  }
}

template <class L>
void encode_strip(Int2, Strip strip, const Coded target, const Encoding how) {
  const int64_t rest = strip.count % 128;
  strip.count -= rest;
  encode_whole_blocks<L>(strip, target, how);
  if (!rest) return;
  float padded[128] = {};
  std::memcpy(padded, strip.values + strip.count, rest * sizeof(float));
  encode_whole_blocks<L>({padded, strip.at + strip.count, 128}, target, how);
}

// Calls `use(lanes, at, values)` with the first row's values [begin, end), times `weight`.
template <class L, class Use>
[[gnu::flatten]] void for_row(Int2, const Coded source, float weight, int64_t begin, int64_t end,
                              Use use) {
  using Shorts = typename ShortsOf<L>::Type;
  const int16_t* const signs = sign_sequence();
  for (int64_t at = begin; at < end; at += 128) {
    const uint32_t scale = Scalar::bits(scales_of<Int2>(source)[at / 128]);
    const bool is_rotated = scale & kSignBit;
    const float factor = Scalar::floats(is_rotated ? scale & 0x7FFF0000u : scale) * weight;
    Shorts numbers = Shorts::unpacked(source.codes + at / 4, is_rotated ? Int2::kLow : 0,
                                      is_rotated ? Int2::kHigh : 1);
    if (is_rotated) {
      numbers.mix();
      numbers.flip(signs + Int2::kSecondSigns + ((scale & 0xFFFF) >> 6));
      numbers.mix();
      numbers.flip(signs + (scale & 1023));
    }
    if (at + 128 <= end) {
      numbers.for_floats(factor, [=](auto lanes, int i, auto value) { use(lanes, at + i, value); });
      continue;
    }
    float last[128];
    numbers.for_floats(factor,
                       [&](auto lanes, int i, auto value) { lanes.store(last + i, value); });
    for (int64_t i = 0; i < end - at; ++i) use(Scalar{}, at + i, last[i]);
  }
}

}  // namespace
}  // namespace msamp
