// Encode and decode for the int8 format. A block is rotated, and has a negative scale, or is plain.
// Where the format keeps small values, plain blocks have tapered codes.
#pragma once

#include "rotation.h"

namespace msamp {
namespace {

// A block that is ready to be rounded.
struct Block {
  const float* numbers;
  uint32_t amax;
  bool is_rotated;
};

// Rotates a block into `room`, unless it has to stay plain.
template <class L>
inline Block prepare(const float* values, int64_t count, const Coded& target, int64_t size,
                     uint32_t large, float* room) {
  const uint32_t amax = amax_bits<L>(values, count);
  const uint32_t least = Smallest::of(find<L, Smallest>(values, count));
  const bool wide =
      target.keeps_small && Scalar::floats(amax) > Scalar::floats(least) * kRotatedSpan;
  if (count < size || !least || amax > large || wide) return {values, amax, false};
  return {room, rotate<L>(values, size, room), true};
}

// Stores the codes of `scaled(lanes, i)`, for a block that starts `at` values into the run.
template <class L, class Scaled>
inline void round_integers(uint8_t* codes, int64_t at, int64_t count, const Rounding rounding,
                           Scaled scaled) {
  if (!rounding.stochastic) {
    L::store_integers(codes + at, count,
                      [=](auto lanes, int64_t i) { return lanes.round(scaled(lanes, i)); });
    return;
  }
  const uint32_t seed = rounding.seed + uint32_t(at);
  L::store_integers(codes + at, count, [=](auto lanes, int64_t i) {
    const auto code =
        round_scaled<Int8, true, decltype(lanes)>(scaled(lanes, i), seed + uint32_t(i));
    return code.sign >= kSignBit ? -code.magnitude : code.magnitude;
  });
}

// Encodes the blocks of a strip, which `block_at(offset, count, room)` gives.
template <class L, class Size, class Count, class BlockAt>
[[gnu::flatten]] void encode_blocks(Size size, Count numel, const Strip strip, const Coded target,
                                    const Rounding rounding, BlockAt block_at) {
  float* const scales = scales_of<Int8>(target) + strip.at / size;
  alignas(64) float room[kStripValues];
  const float* numbers_of[kStripBlocks];
  uint32_t amax[kStripBlocks], sign[kStripBlocks];
  float factors[kStripBlocks];
  for (int64_t index = 0, at = 0; at < numel; ++index, at += size) {
    const int64_t count = block_length(size, numel, at);
    prefetch(strip.next + at * strip.next_itemsize, count * strip.next_itemsize);
    const Block block = block_at(at, count, room + at);
    numbers_of[index] = block.numbers;
    amax[index] = block.amax;
    sign[index] = block.is_rotated ? kSignBit : 0;
  }
  for (int64_t index = 0; index <= (numel - 1) / size; ++index) {
    const bool tapered = target.keeps_small && !sign[index];
    const uint32_t magnitude =
        Scalar::bits(tapered ? block_scale<Tapered>(amax[index]) : block_scale<Int8>(amax[index]));
    const float scale = Scalar::floats(magnitude | (amax[index] < kInfinityBits ? sign[index] : 0));
    scales[index] = scale;
    factors[index] = 1.0f / scale;
  }
  for (int64_t index = 0, at = 0; at < numel; ++index, at += size) {
    const int64_t count = block_length(size, numel, at);
    const float *const numbers = numbers_of[index], by = factors[index];
    const auto scaled = [=](auto lanes, int64_t i) { return lanes.load(numbers + i) * by; };
    if (amax[index] >= kInfinityBits) {
      std::memset(target.codes + strip.at + at, 0, count);
    } else if (target.keeps_small && !sign[index]) {
      round_integers<L>(target.codes, strip.at + at, count, rounding, [=](auto lanes, int64_t i) {
        return Tapered::root<decltype(lanes)>(scaled(lanes, i));
      });
    } else {
      round_integers<L>(target.codes, strip.at + at, count, rounding, scaled);
    }
  }
}

template <class L>
void encode_strip(Int8, const Strip strip, const Coded target, const Encoding how) {
  with_sizes<Int8>(target.block_size, strip.count, [&](auto size, auto numel) {
    encode_blocks<L>(size, numel, strip, target, how.rounding,
                     [=](int64_t at, int64_t count, float* room) {
                       return prepare<L>(strip.values + at, count, target, size, how.large(), room);
                     });
  });
}

// One block's codes in each row of a source.
struct Terms {
  const Coded& source;
  float weight;
  int64_t block, count;

  float scale(int64_t row) const { return scales_of<Int8>(source, row)[block]; }
  bool is_rotated(int64_t row) const { return scale(row) < 0 && count == source.block_size; }
  const int8_t* codes(int64_t row) const {
    return reinterpret_cast<int8_t*>(source.codes) + row * source.codes_stride +
           block * source.block_size;
  }

  // Calls `use(lanes, i, values)` with a row's numbers times its scale and the weight.
  template <class L, class Use>
  void for_terms(int64_t row, Use use) const {
    const int8_t* const from = codes(row);
    const float by = scale(row) * weight;
    if (source.keeps_small && !(scale(row) < 0)) {
      for_lanes<L>(count, [=](auto lanes, int64_t i) {
        use(lanes, i, Tapered::power<decltype(lanes)>(lanes.load(from + i)) * by);
      });
    } else {
      for_lanes<L>(count, [=](auto lanes, int64_t i) { use(lanes, i, lanes.load(from + i) * by); });
    }
  }

  int64_t rotated_rows() const {
    int64_t found = 0;
    for (int64_t row = 0; row < source.rows; ++row) found += is_rotated(row);
    return found;
  }

  // Sums the rotated rows, or the plain ones. There must be one.
  template <class L>
  void sum(bool rotated, float* total) const {
    bool started = false;
    for (int64_t row = 0; row < source.rows; ++row) {
      if (is_rotated(row) != rotated) continue;
      for_terms<L>(row, [=](auto lanes, int64_t i, auto term) {
        lanes.store(total + i, started ? lanes.load(total + i) + term : term);
      });
      started = true;
    }
  }

  // Writes the real sum of all rows.
  template <class L>
  void sum_all(float* total) const {
    const int64_t rotated = rotated_rows();
    const bool has_plain = rotated < source.rows;
    if (has_plain) sum<L>(false, total);
    if (!rotated) return;
    alignas(64) float room[kStripValues];
    sum<L>(true, room);
    unrotate<L>(
        count, [&](int64_t i) { return L::load(room + i); }, room,
        [=](int64_t i, auto value) {
          L::store(total + i, has_plain ? value + L::load(total + i) : value);
        });
  }
};

// Calls `use(lanes, at, values)` with the first row's whole blocks [begin, end), times `weight`.
template <class L, class Use>
inline void for_row(Int8, const Coded source, float weight, int64_t begin, int64_t end, Use use) {
  alignas(64) float room[kStripValues];
  for_blocks(source.block_size, begin, end, [&](int64_t block, int64_t at, int64_t count) {
    const Terms terms{source, weight, block, count};
    const int8_t* const codes = terms.codes(0);
    const float by = terms.scale(0) * weight;
    if (terms.is_rotated(0)) {
      unrotate<L>(
          count, [=](int64_t i) { return L::load(codes + i) * by; }, room,
          [=](int64_t i, auto value) { use(L{}, at + i, value); });
    } else {
      terms.for_terms<L>(0, [=](auto lanes, int64_t i, auto term) { use(lanes, at + i, term); });
    }
  });
}

// Encodes the sum of the rows. Where all are rotated, nothing needs a transform.
template <class L>
void recode_strip(const Coded source, float weight, int64_t first, int64_t numel,
                  const Coded target, const Encoding how, float* tile) {
  const int64_t size = source.block_size, first_block = first / size;
  int64_t index = 0;
  const auto block_at = [&](int64_t at, int64_t count, float* room) {
    const Terms terms{source, weight, first_block + index++, count};
    if (terms.rotated_rows() == source.rows) {
      terms.sum<L>(true, room);
      return Block{room, amax_bits<L>(room, count), true};
    }
    terms.sum_all<L>(tile + at);
    return prepare<L>(tile + at, count, target, size, how.large(), room);
  };
  encode_blocks<L>(size, numel, {tile, first, numel}, target, how.rounding, block_at);
}

}  // namespace
}  // namespace msamp
