// Error feedback, which msamp/_kernels/residuals.py defines and explains.
#pragma once

#include "strips.h"

namespace msamp {
namespace {

// The residual of one strip. `owed` and `fed` each have room for the strip.
template <class L>
struct Residual {
  int8_t* codes;
  float* scales;
  float* owed;
  float* fed;

  // Decodes the residual. Unless `most` is zero, it returns the strip with that added.
  template <class Size, class Count>
  Strip feed(Strip strip, float most, Size size, Count count) const {
    uint32_t amax[kStripBlocks];
    if (most != 0) find_in_blocks<L, Largest>(strip.values, size, count, amax);
    for (int64_t block = 0, at = 0; at < count; ++block, at += size) {
      float scale = scales[block];
      if (most != 0 && amax[block] && scale > Scalar::floats(amax[block]) * most) scale = 0;
      prefetch(reinterpret_cast<uintptr_t>(codes) + count + at, size);
      const float* const values = strip.values + at;
      for_lanes<L>(block_length(size, count, at), [=, *this](auto lanes, int64_t i) {
        const auto old = lanes.load(codes + at + i) * scale, value = lanes.load(values + i);
        lanes.store(owed + at + i, old);
        lanes.store(fed + at + i, value != 0 ? value + old : value);
      });
    }
    if (most != 0) strip.values = fed;
    return strip;
  }

  // Stores `owed`.
  template <class Size, class Count>
  void store(Size size, Count count) const {
    uint32_t amax[kStripBlocks];
    find_in_blocks<L, Largest>(owed, size, count, amax);
    for (int64_t block = 0, at = 0; at < count; ++block, at += size) {
      if (amax[block] >= kInfinityBits) continue;
      const float scale = Scalar::floats(amax[block]) * (1 / 127.0f);
      const float factor = 1.0f / (scales[block] = scale < FLT_MIN ? FLT_MIN : scale);
      L::store_integers(reinterpret_cast<uint8_t*>(codes + at), block_length(size, count, at),
                        [=, from = owed + at](auto lanes, int64_t i) {
                          return lanes.round(lanes.load(from + i) * factor);
                        });
    }
  }
};

}  // namespace
}  // namespace msamp
