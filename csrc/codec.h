// Encode and decode, for any format and any set of lanes.
//
// The arithmetic is that of msamp/_kernels/blocks.py, operation for operation.
#pragma once

#include "floating.h"
#include "int8.h"
#include "two_bits.h"

namespace msamp {
namespace {

template <class Body>
inline void with_format(Format format, Body body) {
  switch (format) {
    case Format::kE4M3:
      return body(E4M3{});
    case Format::kE5M2:
      return body(E5M2{});
    case Format::kInt8:
      return body(Int8{});
    case Format::kE2M1:
      return body(E2M1{});
    case Format::kInt2:
      return body(Int2{});
  }
}

template <class Fmt>
constexpr bool kRotates = std::is_same_v<Fmt, Int8>;

// Writes (or adds) the first row's values [begin, end), times `weight`, to `out`.
template <class L, class Fmt, bool Add, class T>
void decode_row(const Coded source, float weight, int64_t begin, int64_t end, T* out) {
  for_row<L>(Fmt{}, source, weight, begin, end, [=](auto lanes, int64_t at, auto value) {
    T* const to = out + (at - begin);
    lanes.store(to, Add ? lanes.load(to) + value : value);
  });
}

// Writes the weighted sum of the rows, taken in order, to `tile`.
template <class L, class Fmt>
inline void sum_rows(const Coded& source, float weight, int64_t begin, int64_t end, float* tile) {
  if constexpr (kRotates<Fmt>) {
    for_blocks(source.block_size, begin, end, [&](int64_t block, int64_t at, int64_t count) {
      Terms{source, weight, block, count}.sum_all<L>(tile + (at - begin));
    });
  } else {
    decode_row<L, Fmt, false>(source, weight, begin, end, tile);
    Coded row = source;
    for (int64_t index = 1; index < source.rows; ++index) {
      row.codes += source.codes_stride;
      row.scales = scales_of<Fmt>(source, index);
      decode_row<L, Fmt, true>(row, weight, begin, end, tile);
    }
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
        encode_strip<L>(format, strip, job.target,
                        {job.rounding, false, job.values.dtype == Dtype::kFloat16});
      }
    });
  }
}

template <class L, class Fmt, class T>
void decode_into(const DecodeJob& job, T* target, int64_t begin, int64_t end, float* tile) {
  if (job.source.rows == 1) {
    const auto row = job.add ? decode_row<L, Fmt, true, T> : decode_row<L, Fmt, false, T>;
    return row(job.source, job.weight, begin, end, target + begin);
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
