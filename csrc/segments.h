// One segment of a table, for any set of lanes.
//
// The arithmetic is that of `_transcode` in msamp/_kernels/reference.py, operation for operation.
#pragma once

#include <initializer_list>

#include "codec.h"
#include "residuals.h"

namespace msamp {
namespace {

// A job's operands, as pointers.
struct Operands {
  const SegmentJob& job;

  uint8_t* address(int64_t tensor, int64_t at) const {
    return reinterpret_cast<uint8_t*>((tensor == kScratch ? job.scratch : job.addresses[tensor]) +
                                      at);
  }
  Values values(const Operand& of, int64_t row = 0) const {
    return {address(of.tensor, of.at + row * job.stage.row_bytes), static_cast<Dtype>(of.type)};
  }
  Coded coded(const Operand& of) const {
    const Stage& stage = job.stage;
    return {address(of.tensor, of.at),
            address(of.tensor, of.scales_at),
            stage.rows,
            stage.row_bytes,
            stage.row_bytes,
            stage.format,
            stage.keeps_small,
            stage.block_size ? stage.block_size : job.segment.numel};
  }
  uint32_t* amax() const {
    return reinterpret_cast<uint32_t*>(address(kAmaxes, job.segment.amax_at));
  }
};

// Writes `combine(value of the strip, value of `with`)` to the tile, which becomes the strip.
template <class L, class Combine>
inline void combine_into(float* tile, Strip& strip, Values with, Combine combine) {
  with_values(with, [=, from = strip.values, at = strip.at, count = strip.count](const auto* all) {
    for_lanes<L>(count, [=](auto lanes, int64_t i) {
      lanes.store(tile + i, combine(lanes.load(from + i), lanes.load(all + at + i)));
    });
  });
  strip.values = tile;
}

// Returns the real values that the source's rows add up to.
template <class L, class Fmt>
Strip read_strip(const Operands operands, int64_t at, int64_t count, float* tile) {
  const Stage& stage = operands.job.stage;
  const Segment& segment = operands.job.segment;
  if (segment.source.type == kCoded) {
    sum_rows<L, Fmt>(operands.coded(segment.source), stage.weight, at, at + count, tile);
    return {tile, at, count};
  }
  Strip strip = load_strip<L>(operands.values(segment.source), at, count, tile);
  const auto each = [&](auto change) {
    for_lanes<L>(count, [=, from = strip.values](auto lanes, int64_t i) {
      lanes.store(tile + i, change(lanes.load(from + i)));
    });
    strip.values = tile;
  };
  const float shrink = stage.shrink, divisor = stage.divisor;
  if (shrink != 1.0f) each([=](auto value) { return value * shrink; });
  for (int64_t row = 1; row < stage.rows; ++row) {
    combine_into<L>(tile, strip, operands.values(segment.source, row),
                    [=](auto total, auto value) { return total + value * shrink; });
  }
  if (divisor != 1.0f) each([=](auto value) { return value / divisor; });
  if (stage.differences && segment.other.type != kNone) {
    combine_into<L>(tile, strip, operands.values(segment.other),
                    [](auto value, auto earlier) { return value - earlier; });
  }
  return strip;
}

// The scale of a tensor that has only one. For a sum, the rows' scales give a bound.
template <class Fmt>
float one_scale(const Operands operands) {
  const Stage& stage = operands.job.stage;
  const Segment& segment = operands.job.segment;
  if (segment.source.type != kCoded) {
    const float scale = block_scale<Fmt>(*operands.amax());
    return segment.power_of_two ? power_of_two_above<Fmt>(scale) : scale;
  }
  const Coded rows = operands.coded(segment.source);
  float bound = Scalar::load(scales_of<Fmt>(rows)) * stage.shrink;
  for (int64_t row = 1; row < rows.rows; ++row) {
    bound += Scalar::load(scales_of<Fmt>(rows, row)) * stage.shrink;
  }
  bound /= stage.divisor;
  constexpr float kCeiling = kDecodedCeiling / Fmt::kMax;
  return bound < FLT_MIN ? FLT_MIN : bound > kCeiling ? kCeiling : bound;
}

// Calls `encode` on the strip, or on that and its residual, and records what it has lost.
template <class L, class Fmt, class Encode>
void with_feedback(const Operands operands, const Strip strip, const Coded target, float* tile,
                   Encode encode) {
  const Stage& stage = operands.job.stage;
  const Operand& other = operands.job.segment.other;
  const int64_t block_size = stage.block_size ? stage.block_size : 128;
  const int64_t room = (strip.count + 15) & -16, first = strip.at;
  const Residual<L> residual{
      reinterpret_cast<int8_t*>(operands.address(other.tensor, other.at + first)),
      reinterpret_cast<float*>(operands.address(other.tensor, other.scales_at)) +
          first / block_size,
      tile + room, tile + 2 * room};
  const bool feeds = operands.job.segment.feeds;
  with_sizes<Fmt>(block_size, strip.count, [&](auto size, auto count) {
    const Strip fed = residual.feed(strip, feeds ? stage.most_owed : 0.0f, size, count);
    encode(fed);
    const auto record = [&](auto next) {
      for_row<L>(Fmt{}, target, 1.0f, first, first + count, [=](auto lanes, int64_t at, auto sent) {
        float* const owed = residual.owed + (at - first);
        const auto lost = lanes.load(fed.values + (at - first)) - sent;
        lanes.store(owed, next(lanes.load(owed), lost, lanes.load(strip.values + (at - first))));
      });
    };
    if (feeds) {
      record([](auto owed, auto lost, auto value) { return value != 0 ? lost : owed; });
    } else {
      record([by = stage.feedback](auto owed, auto lost, auto) { return owed + lost * by; });
    }
    residual.store(size, count);
  });
}

template <class L, class Fmt>
void encode_segment(const Operands operands, int64_t begin, int64_t end, float* tile) {
  const Stage& stage = operands.job.stage;
  const Segment& segment = operands.job.segment;
  Rounding rounding = operands.job.rounding;
  rounding.seed += uint32_t(segment.noise);
  Coded target = operands.coded(segment.target);
  float scale;
  if (!stage.block_size) {  // Threads share the segment, so each works with a copy.
    scale = one_scale<Fmt>(operands);
    if (begin == 0) *static_cast<float*>(target.scales) = scale;
    target.scales = &scale;
  }
  const bool has_residual = segment.other.type == kCoded;
  const Encoding how{rounding, segment.power_of_two != 0, segment.float16 != 0,
                     has_residual || stage.differences};
  const auto encode = [&](const Strip strip) {
    if (stage.block_size) return encode_strip<L>(Fmt{}, strip, target, how);
    encode_strip_with_scales<L, Fmt>(strip, target, rounding);
  };
  const int64_t size = stage.block_size ? strip_size(stage.block_size) : kStripValues;
  for (int64_t at = begin; at < end; at += size) {
    const int64_t count = smaller(size, end - at);
    if (has_residual) {
      with_feedback<L, Fmt>(operands, read_strip<L, Fmt>(operands, at, count, tile), target, tile,
                            encode);
    } else if (kRotates<Fmt> && segment.source.type == kCoded) {
      recode_strip<L>(operands.coded(segment.source), stage.weight, at, count, target, how, tile);
    } else {
      encode(read_strip<L, Fmt>(operands, at, count, tile));
    }
  }
}

template <class L, class Fmt>
void read_segment(const Operands operands, int64_t begin, int64_t end, float* tile) {
  const Operand& target = operands.job.segment.target;
  uint32_t amax = 0;
  for (int64_t at = begin; at < end; at += kStripValues) {
    const Strip strip = read_strip<L, Fmt>(operands, at, smaller(kStripValues, end - at), tile);
    if (target.type == kAmax) {
      amax = Scalar::max(amax, amax_bits<L>(strip.values, strip.count));
      continue;
    }
    with_values(operands.values(target), [=](auto* all) {
      for_lanes<L>(strip.count, [=](auto lanes, int64_t i) {
        lanes.store(all + at + i, lanes.load(strip.values + i));
      });
    });
  }
  if (target.type != kAmax) return;
  uint32_t* const shared = operands.amax();
#pragma omp critical(msamp_amax)
  *shared = Scalar::max(*shared, amax);
}

template <class L>
void transcode_flat(const SegmentJob& job, int64_t begin, int64_t end, float* tile) {
  const Operands operands{job};
  const Operand &source = job.segment.source, &target = job.segment.target;
  if (source.type == kBytes) {
    std::memmove(operands.address(target.tensor, target.at + begin),
                 operands.address(source.tensor, source.at + begin), end - begin);
  } else if (source.type == kCoded && target.type != kCoded) {
    const DecodeJob decoding{operands.coded(source), job.stage.weight, operands.values(target),
                             job.stage.differences};
    decode<L>(decoding, begin, end, tile);
  } else {
    with_format(job.stage.format, [&](auto format) {
      using Fmt = decltype(format);
      const auto run = target.type == kCoded ? encode_segment<L, Fmt> : read_segment<L, Fmt>;
      run(operands, begin, end, tile);
    });
  }
}

// With a width, `begin` is the start of a row, and each row is taken as a segment of its own.
template <class L>
void transcode(const SegmentJob& job, int64_t begin, int64_t end, float* tile) {
  const Stage& stage = job.stage;
  if (!stage.width || job.segment.source.type == kBytes)
    return transcode_flat<L>(job, begin, end, tile);
  const bool packed = stage.format == Format::kE2M1;
  const int64_t scales_a_row = ((stage.width - 1) / stage.block_size + 1) * (packed ? 2 : 4);
  for (int64_t first = begin; first < end; first += stage.width) {
    Segment row = job.segment;
    row.numel = smaller(stage.width, end - first);
    row.noise += first;
    for (Operand* const operand : {&row.source, &row.target, &row.other}) {
      const bool is_float32 = operand->type == int64_t(Dtype::kFloat32);
      operand->at += operand->type == kCoded ? first >> packed : first * (is_float32 ? 4 : 2);
      operand->scales_at += first / stage.width * scales_a_row;
    }
    transcode_flat<L>({stage, row, job.addresses, job.scratch, job.rounding}, 0, row.numel, tile);
  }
}

}  // namespace
}  // namespace msamp
