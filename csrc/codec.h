// Encode and decode, for any set of lanes.
//
// The arithmetic is that of msamp/_kernels/reference.py, operation for operation.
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

template <class Body>
inline void with_format(Format format, Body body) {
  return format == Format::kE4M3 ? body(E4M3{}) : body(E5M2{});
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

// The largest magnitude, as bits: compared as integers, NaN beats infinity, where a float
// comparison would drop it.
template <class L>
inline uint32_t amax_bits(const float* values, int64_t count) {
  const auto magnitude = [=](int64_t i) { return L::bits(L::load(values + i)) & ~kSignBit; };
  constexpr int kStep = L::kWidth;
  auto widest = L::splat(0);
  int64_t i = 0;
  for (; kStep > 1 && i + 4 * kStep <= count; i += 4 * kStep) {
    widest = L::max(widest, L::max(L::max(magnitude(i), magnitude(i + kStep)),
                                   L::max(magnitude(i + 2 * kStep), magnitude(i + 3 * kStep))));
  }
  uint32_t amax = L::largest(widest);
  for (; i < count; ++i) amax = Scalar::max(amax, Scalar::bits(values[i]) & ~kSignBit);
  return amax;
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

// Rounds a scale up to a power of two, as `power_of_two_scale` does. NaN stays NaN.
template <class Fmt>
inline float power_of_two_above(float scale) {
  const uint32_t least = Scalar::bits(scale * Fmt::kMax / Fmt::kMax);
  const uint32_t power = (Scalar::max(least, Scalar::bits(FLT_MIN)) + 0x007FFFFFu) & kInfinityBits;
  return scale == scale ? Scalar::floats(power) : scale;
}

// Values [at, at + count) of a run, widened to float32 and small enough to stay in the L1 cache.
struct Strip {
  const float* values;
  int64_t at;
  int64_t count;
  uintptr_t next = 0;  // Where the next strip comes from, for `prefetch`.
  int64_t next_itemsize = 0;
};

// Encodes a strip of whole blocks, with a new scale for each. Taking the blocks through each step
// together lets their reductions and divisions overlap.
template <class L, class Fmt>
void encode_strip(const Strip strip, const Coded target, const Rounding rounding,
                  bool power_of_two = false) {
  const int64_t size = target.block_size;
  float* const scales = target.scales + strip.at / size;
  uint32_t amax[kStripBlocks] = {};
  float scale[kStripBlocks], factor[kStripBlocks];
  for (int64_t block = 0, at = 0; at < strip.count; ++block, at += size) {
    amax[block] = amax_bits<L>(strip.values + at, smaller(size, strip.count - at));
  }
  for (int64_t block = 0; block < kStripBlocks; ++block) {
    scale[block] = block_scale<Fmt>(amax[block]);
    if (power_of_two) scale[block] = power_of_two_above<Fmt>(scale[block]);
    factor[block] = 1.0f / scale[block];
  }
  for (int64_t block = 0, at = 0; at < strip.count; ++block, at += size) {
    const int64_t count = smaller(size, strip.count - at);
    const float* const values = strip.values + at;
    uint8_t* const codes = target.codes + strip.at + at;
    prefetch(strip.next + at * strip.next_itemsize, count * strip.next_itemsize);
    scales[block] = scale[block];
    if (amax[block] >= kInfinityBits) {
      std::memset(codes, kNanCode, count);
    } else if (!rounding.stochastic) {
      L::template store_nearest<Fmt>(codes, values, count, factor[block]);
    } else {
      const uint32_t seed = rounding.seed + uint32_t(strip.at + at);
      L::store_codes(codes, count, [=, by = factor[block]](auto lanes, int64_t i) {
        return round_scaled<Fmt, true, decltype(lanes)>(lanes.load(values + i) * by,
                                                        seed + uint32_t(i));
      });
    }
  }
}

// Encodes with the scales that the target has. They cannot show an overflow, so the codes do.
template <class L, class Fmt, bool Stochastic>
void encode_with_scales(const Strip strip, const Coded target, uint32_t seed) {
  prefetch(strip.next, strip.count * strip.next_itemsize);
  const auto encode_block = [=](int64_t block, int64_t at, int64_t count) {
    const float* const values = strip.values + (at - strip.at);
    const float factor = 1.0f / target.scales[block];
    L::store_codes(target.codes + at, count, [=](auto lanes, int64_t i) {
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
void encode_strip_with_scales(const Strip strip, const Coded target, const Rounding rounding) {
  const auto encode =
      rounding.stochastic ? encode_with_scales<L, Fmt, true> : encode_with_scales<L, Fmt, false>;
  encode(strip, target, rounding.seed);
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

// Writes (or adds) one row's values [begin, end), times `weight`, to `out`.
template <class L, class Fmt, bool Add, class T>
void decode_row(const Coded source, float weight, int64_t row, int64_t begin, int64_t end, T* out) {
  const uint8_t* const codes = source.codes + row * source.codes_stride;
  const float* const scales = source.scales + row * source.scales_stride;
  for_blocks(source.block_size, begin, end, [=](int64_t block, int64_t at, int64_t count) {
    T* const to = out + (at - begin);
    const auto write = [=](auto lanes, int64_t i, auto value) {
      lanes.store(to + i, Add ? lanes.load(to + i) + value : value);
    };
    L::template for_decoded<Fmt>(codes + at, count, scales[block] * weight, write);
  });
}

// Writes the weighted sum of the rows, taken in order, to `tile`.
template <class L, class Fmt>
inline void sum_rows(const Coded& source, float weight, int64_t begin, int64_t end, float* tile) {
  decode_row<L, Fmt, false>(source, weight, 0, begin, end, tile);
  for (int64_t row = 1; row < source.rows; ++row) {
    decode_row<L, Fmt, true>(source, weight, row, begin, end, tile);
  }
}

template <class L>
void encode(const EncodeJob& job, int64_t begin, int64_t end, float* tile) {
  const int64_t size = job.keep_scales ? kStripValues : strip_size(job.target.block_size);
  for (int64_t at = begin; at < end; at += size) {
    const Strip strip = load_strip<L>(job.values, at, smaller(size, end - at), tile);
    with_format(job.target.format, [&](auto format) {
      using Fmt = decltype(format);
      if (job.keep_scales) {
        encode_strip_with_scales<L, Fmt>(strip, job.target, job.rounding);
      } else {
        encode_strip<L, Fmt>(strip, job.target, job.rounding);
      }
    });
  }
}

template <class L, class Fmt, class T>
void decode_into(const DecodeJob& job, T* target, int64_t begin, int64_t end, float* tile) {
  if (job.source.rows == 1) {
    const auto row = job.add ? decode_row<L, Fmt, true, T> : decode_row<L, Fmt, false, T>;
    return row(job.source, job.weight, 0, begin, end, target + begin);
  }
  for (int64_t at = begin; at < end; at += kStripValues) {
    const int64_t count = smaller(kStripValues, end - at);
    sum_rows<L, Fmt>(job.source, job.weight, at, at + count, tile);
    for_lanes<L>(count, [=, out = target + at, add = job.add](auto lanes, int64_t i) {
      lanes.store(out + i, add ? lanes.load(out + i) + lanes.load(tile + i) : lanes.load(tile + i));
    });
  }
}

template <class L>
void decode(const DecodeJob& job, int64_t begin, int64_t end, float* tile) {
  with_format(job.source.format, [&](auto format) {
    with_values(job.target, [&](auto* target) {
      decode_into<L, decltype(format)>(job, target, begin, end, tile);
    });
  });
}

}  // namespace
}  // namespace msamp
