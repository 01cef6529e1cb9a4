// One step of Adam on block-scaled moments, for any set of lanes.
//
// The arithmetic is that of `adam_step` in msamp/_kernels/reference.py, operation for operation.
// msamp/_kernels/moments.py describes how the moments are stored, and why.
#pragma once

#include <type_traits>

#include "strips.h"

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

template <class T>
constexpr bool kScaled = !std::is_same_v<T, float>;

constexpr float kAverageScaleFloor = 0x1p-100f;
constexpr float kRootScaleFloor = 0x1p-46f;

// The smallest power of two from `floor` on under which a finite `amax` fits in T.
template <class T>
inline float moment_scale(uint32_t amax, float floor) {
  const uint32_t top = Scalar::bits(Stored<T>::kMax);
  const uint32_t least = Scalar::max(amax, Scalar::bits(Stored<T>::kMax * floor));
  return Scalar::floats((least - top + Scalar::bits(1.0f) + 0x007FFFFFu) & kInfinityBits);
}

// Gives a block of `values` its scale, and returns what they are multiplied by to be stored. With
// inf or NaN among them, both are NaN.
template <class L, class T>
inline float rescale(const float* values, int64_t count, float floor, float* scale) {
  const uint32_t amax = amax_bits<L>(values, count);
  *scale = amax < kInfinityBits ? moment_scale<T>(amax, floor) : Scalar::floats(kNanBits);
  return 1.0f / *scale / Stored<T>::kUnit;
}

// Stores `dithered(lanes, i)`, which has random bits added below the last one that T keeps.
template <class L, class T, class Dithered>
inline void store_block(T* codes, int64_t count, float factor, Dithered dithered) {
  if (factor != factor) {
    std::memset(static_cast<void*>(codes), 0, count * sizeof(T));
    return;
  }
  for_lanes<L>(count, [=](auto lanes, int64_t i) {
    lanes.store_toward_zero(codes + i, dithered(lanes, i));
  });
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
  } else {
    V::store(to, value);
  }
}

// Steps the `count` values of the block that starts at `at`. P, M and S are the types of the
// parameter and the two moments.
//
// The parameter is updated from moments that are not yet rounded. Storing them comes last, since it
// needs their largest values.
template <class L, class P, class M, class S>
inline void adam_block(const AdamJob& job, const float* gradient, int64_t at, int64_t count) {
  alignas(64) float averages[kMomentBlock], roots[kMomentBlock];
  const AdamFactors by = job.factors;
  const int64_t block = at / kMomentBlock;
  P* const parameter = static_cast<P*>(job.parameter.data) + at;
  M* const first = static_cast<M*>(job.exp_avg.data) + at;
  S* const second = static_cast<S*>(job.exp_avg_sq.data) + at;
  const float first_scale = kScaled<M> ? job.exp_avg.scales[block] : 1.0f;
  const float root_scale = kScaled<S> ? job.exp_avg_sq.scales[block] : 1.0f;
  const float keep1 = first_scale * by.beta1 * Stored<M>::kUnit;
  const float keep2 = root_scale * root_scale * by.beta2;
  const uint32_t hash = random_bits(job.seed + uint32_t(block));
  const auto random = [=](auto lanes, int64_t i) {
    return lanes.load(kRandomOffsets.of + i) + hash;
  };

  for_lanes<L>(count, [&](auto lanes, int64_t i) {
    auto g = lanes.load(gradient + i), m = lanes.load(first + i), v = lanes.load(second + i);
    if (by.l2 != 0.0f) g = g + lanes.load(parameter + i) * by.l2;
    m = m * keep1 + g * by.gain1;
    v = (kScaled<S> ? v * v : v) * keep2 + g * by.gain2 * g;
    lanes.store(averages + i, m);
    lanes.store(roots + i, lanes.sqrt(v));
    if constexpr (!kScaled<M>) lanes.store(first + i, m);
    if constexpr (!kScaled<S>) lanes.store(second + i, v);
  });

  // Found early, so that the wait for them overlaps with the divisions.
  const float first_factor =
      kScaled<M> ? rescale<L, M>(averages, count, kAverageScaleFloor, job.exp_avg.scales + block)
                 : 1.0f;
  const float root_factor =
      kScaled<S> ? rescale<L, S>(roots, count, kRootScaleFloor, job.exp_avg_sq.scales + block)
                 : 1.0f;

  for_lanes<L>(count, [&](auto lanes, int64_t i) {
    const auto update = lanes.load(averages + i) * by.step_size / (lanes.load(roots + i) + by.eps);
    const auto updated = lanes.load(parameter + i) * by.decay - update;
    store_parameter<decltype(lanes)>(parameter + i, updated, random(lanes, i));
  });

  if constexpr (kScaled<M>) {
    store_block<L>(first, count, first_factor, [&](auto lanes, int64_t i) {
      const auto noise = random(lanes, i) & ((1u << Stored<M>::Fmt::kDroppedBits) - 1);
      return lanes.floats(lanes.bits(lanes.load(averages + i) * first_factor) + noise);
    });
  }
  if constexpr (kScaled<S>) {
    store_block<L>(second, count, root_factor, [&](auto lanes, int64_t i) {
      const auto root = lanes.bits(lanes.load(roots + i) * root_factor);
      const auto noise = random(lanes, i) >> (32 - Stored<S>::Fmt::kDroppedBits);
      const auto floored = lanes.max(root, lanes.splat(Stored<S>::Fmt::kMinNormalBits));
      return lanes.floats(root == 0 ? root : floored + noise);
    });
  }
}

// Asks for the block of `data` that is a few blocks after `at`.
inline void prefetch_ahead(const void* data, int64_t itemsize, int64_t at) {
  constexpr int64_t kAhead = 4 * kMomentBlock;
  prefetch(reinterpret_cast<uintptr_t>(data) + (at + kAhead) * itemsize, kMomentBlock * itemsize);
}

template <class L, class P, class M, class S>
void adam_blocks(const AdamJob& job, int64_t begin, int64_t end, float* tile) {
  for (int64_t at = begin; at < end; at += kMomentBlock) {
    const int64_t count = smaller(kMomentBlock, end - at);
    const Strip gradient = load_strip<L>(job.gradient, at, count, tile);
    prefetch_ahead(job.gradient.data, gradient.next_itemsize, at);
    prefetch_ahead(job.parameter.data, sizeof(P), at);
    prefetch_ahead(job.exp_avg.data, sizeof(M), at);
    prefetch_ahead(job.exp_avg_sq.data, sizeof(S), at);
    adam_block<L, P, M, S>(job, gradient.values, at, count);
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
    }
  });
}

}  // namespace
}  // namespace msamp
