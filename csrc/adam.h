// One step of Adam on block-scaled moments, for any set of lanes.
//
// The arithmetic is that of `adam_step` in msamp/_kernels/reference.py, operation for operation.
// msamp/_kernels/moments.py describes how the moments are stored, and why.
#pragma once

#include <type_traits>

#include "nibbles.h"

namespace msamp {
namespace {

// How a moment is stored in an array of T. The lanes load and store it divided by `kUnit`.
template <class T>
struct Stored {
  using Fmt = Float16;
  static constexpr float kMax = 65504.0f;
  static constexpr float kUnit = 1.0f;
};

template <>
struct Stored<ShortFloat16> {
  using Fmt = E4M3;
  static constexpr float kMax = E4M3::kMax;
  static constexpr float kUnit = 256.0f;
};

template <>
struct Stored<ByteRoot> {
  using Fmt = ByteRoot;
  static constexpr float kMax = 63488.0f;
  static constexpr float kUnit = 1.0f;
};

template <>
struct Stored<Power> {
  static constexpr float kMax = Power::kMax;
  static constexpr float kUnit = 1.0f;
};

template <class T>
constexpr bool kScaled = !std::is_same_v<T, float>;

// Whether a second moment in T is stored as its root.
template <class T>
constexpr bool kRoot = kScaled<T> && !kNibbles<T>;

constexpr float kAverageScaleFloor = 0x1p-100f;
constexpr float kRootScaleFloor = 0x1p-46f;

// The smallest power of two from `floor` on under which a finite `amax` fits in T.
template <class T>
inline float moment_scale(uint32_t amax, float floor) {
  const uint32_t top = Scalar::bits(Stored<T>::kMax);
  const uint32_t least = Scalar::max(amax, Scalar::bits(Stored<T>::kMax * floor));
  return Scalar::floats((least - top + Scalar::bits(1.0f) + 0x007FFFFFu) & kInfinityBits);
}

// Gives a block its scale, and returns what its values are multiplied by to be stored. With inf or
// NaN among them, both are NaN.
template <class T>
inline float rescale(uint32_t amax, float floor, float* scale) {
  if (amax >= kInfinityBits) return *scale = Scalar::floats(kNanBits);
  *scale = Scalar::floats(Scalar::bits(moment_scale<T>(amax, floor)) | uint32_t{kNibbles<T>} << 23);
  return Scalar::floats((254u << 23) - Scalar::bits(*scale)) / Stored<T>::kUnit;
}

// Calls `body(lanes, i)` as `for_lanes` does, and returns the largest of the bits that it returns.
template <class L, class Count, class Body>
inline uint32_t largest_over(Count count, Body body) {
  auto largest = L::splat(0);
  const int64_t whole = count & -int64_t{L::kWidth};
  for (int64_t i = 0; i < whole; i += L::kWidth) largest = L::max(largest, body(L{}, i));
  uint32_t found = L::largest(largest);
  for (int64_t i = whole; i < count; ++i) found = Scalar::max(found, body(Scalar{}, i));
  return found;
}

// What stands in for a second moment of zero in a block of them, as bits.
template <class L, class S>
inline uint32_t top_of(const void* second, int64_t count) {
  if constexpr (kScaled<S>) {
    return Scalar::bits(kRoot<S> ? 0x1p15f : Power::kMax);
  } else {
    const uint32_t top = amax_bits<L>(static_cast<const float*>(second), count);
    return top ? top : Scalar::bits(1.0f);
  }
}

// The unit of the first moment, from the second as it is stored in S.
template <class S, class V>
inline typename V::U unit_bits(typename V::F second, uint32_t top) {
  const auto own = kRoot<S> ? V::bits(second) : V::bits(second) & ~kSignBit;
  const auto bits = own == 0 ? V::splat(top) : own;
  return (kRoot<S> ? bits : (bits >> 1) + (Scalar::bits(1.0f) >> 1)) & kInfinityBits;
}

// A value's random bits are one hash for its block plus its entry here.
struct RandomOffsets {
  constexpr RandomOffsets() {
    for (uint32_t i = 0; i < kMomentBlock; ++i) of[i] = i * 0x9E3779B9u;
  }
  alignas(64) uint32_t of[kMomentBlock] = {};
};
constexpr RandomOffsets kRandomOffsets;

template <class V, class P>
inline void store_parameter(P* to, typename V::F value, typename V::U random) {
  if constexpr (std::is_same_v<P, BFloat16>) {
    const auto dithered = V::floats(V::bits(value) + (random & 0xFFFFu));
    V::store_toward_zero(to, value == value ? dithered : value);
  } else if constexpr (std::is_same_v<P, Float16>) {
    const auto magnitude = V::bits(value) & ~kSignBit, normal = V::splat(Float16::kMinNormalBits);
    const auto lift = V::floats(magnitude < normal ? normal : V::splat(0));
    const auto dithered = (V::bits(V::floats(magnitude) + lift) + (random & 0x1FFFu)) & ~0x1FFFu;
    const auto rounded = V::bits(V::floats(dithered) - lift) | (V::bits(value) & kSignBit);
    V::store(to, value == value ? V::floats(rounded) : value);
  } else {
    V::store(to, value);
  }
}

// One block on its way through the three passes of a step. P, M and S are the types of the
// parameter and the two moments.
//
// The parameter is updated from moments that are not yet rounded. Each is stored once its largest
// value is known, and the first moment last, since its unit comes from the second.
template <class L, class P, class M, class S>
struct AdamBlock {
  alignas(64) float averages[kMomentBlock], roots[kMomentBlock], peaks[kMomentBlock];
  alignas(64) float squares[kMomentBlock];  // The second moment, if that has four bits.
  uint32_t largest;

  // Returns a block of a moment, in a type that the lanes can load.
  template <class T, class Count>
  static auto* loadable(const Moment& moment, int64_t at, Count count, float* room) {
    if constexpr (kNibbles<T>) {
      unpack_nibbles<T>(static_cast<uint8_t*>(moment.data) + at / 2, count, room);
      return room;
    } else {
      return static_cast<T*>(moment.data) + at;
    }
  }

  template <class Count>
  void accumulate(const AdamJob& job, const float* gradient, int64_t at, Count count) {
    const AdamFactors by = job.factors;
    const P* const parameter = static_cast<P*>(job.parameter.data) + at;
    auto* const first = loadable<M>(job.exp_avg, at, count, averages);
    auto* const second = loadable<S>(job.exp_avg_sq, at, count, squares);
    const float first_scale = kScaled<M> ? job.exp_avg.scales[at / kMomentBlock] : 1.0f;
    const float root_scale = kScaled<S> ? job.exp_avg_sq.scales[at / kMomentBlock] : 1.0f;
    const float keep1 = first_scale * by.beta1 * Stored<M>::kUnit;
    const float keep2 = (kRoot<S> ? root_scale * root_scale : root_scale) * by.beta2;
    const uint32_t top = kScaled<M> ? top_of<L, S>(second, count) : 0;
    largest = largest_over<L>(count, [=](auto lanes, int64_t i) {
      auto g = lanes.load(gradient + i), m = lanes.load(first + i), v = lanes.load(second + i);
      if (by.l2 != 0.0f) g = g + lanes.load(parameter + i) * by.l2;
      if constexpr (kScaled<M>) m = m * lanes.floats(unit_bits<S, decltype(lanes)>(v, top));
      m = m * keep1 + g * by.gain1;
      v = (kRoot<S> ? v * v : v) * keep2 + g * by.gain2 * g;
      const auto root = lanes.sqrt(v);
      lanes.store(averages + i, m);
      lanes.store(roots + i, root);
      if constexpr (!kScaled<M>) lanes.store(first + i, m);
      if constexpr (!kRoot<S>) lanes.store(second + i, v);
      return lanes.bits(kNibbles<S> ? v : root) & ~kSignBit;
    });
    if (!job.most) return;
    for_lanes<L>(count, [=, most = static_cast<BFloat16*>(job.most) + at](auto lanes, int64_t i) {
      const auto root = lanes.load(roots + i);
      const auto now = lanes.bits(root * root) & ~kSignBit;
      const auto peak = lanes.min(lanes.max(now, lanes.bits(lanes.load(most + i)) & ~kSignBit),
                                  lanes.splat(kNanBits));
      lanes.store(peaks + i, lanes.sqrt(lanes.floats(peak)));
      lanes.store_toward_zero(most + i, lanes.floats(peak + 0xFFFFu));
    });
  }

  // Writes the parameter and the second moment, and turns `averages` into ratios.
  template <class Count>
  void update(const AdamJob& job, int64_t at, Count count) {
    const AdamFactors by = job.factors;
    P* const parameter = static_cast<P*>(job.parameter.data) + at;
    [[maybe_unused]] S* const second =
        static_cast<S*>(job.exp_avg_sq.data) + (kNibbles<S> ? 0 : at);
    float factor = 1.0f;
    if constexpr (kScaled<S>)
      factor = rescale<S>(largest, kRoot<S> ? kRootScaleFloor : kAverageScaleFloor,
                          job.exp_avg_sq.scales + at / kMomentBlock);
    const uint32_t top = kScaled<M> ? top_of<L, S>(second, count) : 0;
    const float* const divisors = job.most ? peaks : roots;
    const uint32_t unless_nan = factor == factor ? ~0u : 0, hash = hash_of(job, at);
    largest = largest_over<L>(count, [=](auto lanes, int64_t i) {
      using V = decltype(lanes);
      const auto average = V::load(averages + i);
      const auto random = V::load(kRandomOffsets.of + i) + hash;
      const auto change = average * by.step_size / (V::load(divisors + i) + by.eps);
      store_parameter<V>(parameter + i, V::load(parameter + i) * by.decay - change, random);
      typename V::F stored;
      if constexpr (kNibbles<S>) {
        const auto scaled = V::bits(V::load(squares + i) * factor) & unless_nan;
        const auto floored = V::max(scaled, V::splat(Scalar::bits(1.0f)));
        stored = V::floats(scaled == 0 ? scaled : (floored + (random >> 9)) & kInfinityBits);
        V::store(squares + i, stored);
      } else if constexpr (kScaled<S>) {
        using Fmt = typename Stored<S>::Fmt;
        const auto scaled = V::bits(V::load(roots + i) * factor) & unless_nan;
        const auto floored = V::max(scaled, V::splat(Fmt::kMinNormalBits));
        stored = V::floats(scaled == 0 ? scaled : floored + (random >> (32 - Fmt::kDroppedBits)));
        V::store_toward_zero(second + i, stored);
      } else {
        stored = V::load(second + i);
      }
      const auto ratio = average * V::floats((254u << 23) - unit_bits<S, V>(stored, top));
      V::store(averages + i, ratio);
      return V::bits(ratio) & ~kSignBit;
    });
    if constexpr (kNibbles<S>) {
      pack_nibbles<L>(static_cast<uint8_t*>(job.exp_avg_sq.data) + at / 2, count,
                      [=](auto lanes, int64_t i) {
                        const auto exponent = lanes.bits(lanes.load(squares + i)) >> 23;
                        return lanes.max(exponent, lanes.splat(126)) - 126u;
                      });
    }
  }

  template <class Count>
  void store_first(const AdamJob& job, int64_t at, Count count) {
    if constexpr (kNibbles<M>) {
      const float least = Scalar::floats(Scalar::bits(Scalar::floats(largest) / M::kMax) & ~0xFFu);
      const bool finite = largest < kInfinityBits;
      const float scale = job.exp_avg.scales[at / kMomentBlock] = !finite ? Scalar::floats(kNanBits)
                                                                  : least < kAverageScaleFloor
                                                                      ? kAverageScaleFloor
                                                                      : least;
      pack_nibbles<L>(static_cast<uint8_t*>(job.exp_avg.data) + at / 2, count,
                      [=, factor = 256.0f / scale, hash = hash_of(job, at)](auto lanes, int64_t i) {
                        const auto random = (lanes.load(kRandomOffsets.of + i) + hash) & 0xFFu;
                        const auto fixed = lanes.round(lanes.load(averages + i) * factor);
                        return finite ? ((fixed + random) >> 8) & 15u : lanes.splat(0);
                      });
    } else if constexpr (kScaled<M>) {
      M* const first = static_cast<M*>(job.exp_avg.data) + at;
      float* const scale = job.exp_avg.scales + at / kMomentBlock;
      const float factor = rescale<M>(largest, kAverageScaleFloor, scale);
      if (factor != factor)
        return void(std::memset(static_cast<void*>(first), 0, count * sizeof(M)));
      for_lanes<L>(count, [=, hash = hash_of(job, at)](auto lanes, int64_t i) {
        const auto random = lanes.load(kRandomOffsets.of + i) + hash;
        const auto noise = random & ((1u << Stored<M>::Fmt::kDroppedBits) - 1);
        const auto ratio = lanes.bits(lanes.load(averages + i) * factor);
        lanes.store_toward_zero(first + i, lanes.floats(ratio + noise));
      });
    }
  }

  static uint32_t hash_of(const AdamJob& job, int64_t at) {
    return random_bits(job.seed + uint32_t(at / kMomentBlock));
  }
};

// Asks for the block of `data` that is a few blocks after `at`.
inline void prefetch_ahead(const void* data, int64_t itemsize, int64_t at) {
  constexpr int64_t kAhead = 4 * kMomentBlock;
  prefetch(reinterpret_cast<uintptr_t>(data) + (at + kAhead) * itemsize, kMomentBlock * itemsize);
}

// Three blocks are under way, each a pass behind the next, so that none waits for its largest
// value.
template <class L, class P, class M, class S>
[[gnu::flatten]] void adam_blocks(const AdamJob& job, int64_t begin, int64_t end, float* tile) {
  constexpr std::integral_constant<int64_t, kMomentBlock> kWhole;
  AdamBlock<L, P, M, S> blocks[3];
  const int64_t whole = (end - begin) / kWhole;
  for (int64_t index = 0, at = begin; index < whole + 2; ++index, at += kWhole) {
    if (index < whole) {
      const Strip gradient = load_strip<L>(job.gradient, at, kWhole, tile);
      prefetch_ahead(job.gradient.data, gradient.next_itemsize, at);
      prefetch_ahead(job.parameter.data, sizeof(P), at);
      if (!kNibbles<M>) prefetch_ahead(job.exp_avg.data, sizeof(M), at);
      if (!kNibbles<S>) prefetch_ahead(job.exp_avg_sq.data, sizeof(S), at);
      blocks[index % 3].accumulate(job, gradient.values, at, kWhole);
    }
    if (index >= 1 && index <= whole) blocks[(index - 1) % 3].update(job, at - kWhole, kWhole);
    if (index >= 2) blocks[(index - 2) % 3].store_first(job, at - 2 * kWhole, kWhole);
  }
  if (const int64_t at = begin + whole * kWhole, count = end - at; count) {
    blocks[0].accumulate(job, load_strip<L>(job.gradient, at, count, tile).values, at, count);
    blocks[0].update(job, at, count);
    blocks[0].store_first(job, at, count);
  }
}

template <class L, class P, class M>
void adam_with_first(const AdamJob& job, int64_t begin, int64_t end, float* tile) {
  switch (job.exp_avg_sq.storage) {
    case Storage::kFloat32:
      return adam_blocks<L, P, M, float>(job, begin, end, tile);
    case Storage::kFloat16:
      return adam_blocks<L, P, M, Float16>(job, begin, end, tile);
    case Storage::kByte:
      return adam_blocks<L, P, M, ByteRoot>(job, begin, end, tile);
    case Storage::kNibble:
      return adam_blocks<L, P, M, Power>(job, begin, end, tile);
  }
}

template <class L>
void adam(const AdamJob& job, int64_t begin, int64_t end, float* tile) {
  with_values(job.parameter, [&](auto* parameter) {
    using P = std::remove_pointer_t<decltype(parameter)>;
    switch (job.exp_avg.storage) {
      case Storage::kFloat32:
        return adam_with_first<L, P, float>(job, begin, end, tile);
      case Storage::kFloat16:
        return adam_with_first<L, P, Float16>(job, begin, end, tile);
      case Storage::kByte:
        return adam_with_first<L, P, ShortFloat16>(job, begin, end, tile);
      case Storage::kNibble:
        return adam_with_first<L, P, Seventh>(job, begin, end, tile);
    }
  });
}

}  // namespace
}  // namespace msamp
