// The Python module msamp._kernels._C.
//
// Tensors arrive as addresses, so that nothing links against libtorch and one wheel serves every
// torch. msamp._kernels checks sizes, dtypes and strides before it calls.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>
#include <tuple>

#include "dispatch.h"
#include "formats.h"

namespace py = pybind11;

namespace msamp {
namespace {

using ValuesArg = std::tuple<uintptr_t, int>;
using CodedArg = std::tuple<uintptr_t, uintptr_t, int64_t, int64_t, int64_t, int, bool, int64_t>;
using StageArg = std::tuple<int, bool, int64_t, int64_t, int64_t, int64_t, float, float, float,
                            float, float, bool>;
using SeedArg = std::optional<uint32_t>;

Values values_from(const ValuesArg& arg) {
  const auto [data, dtype] = arg;
  return {reinterpret_cast<void*>(data), static_cast<Dtype>(dtype)};
}

Coded coded_from(const CodedArg& arg) {
  const auto [codes, scales, rows, codes_stride, scales_stride, format, keeps_small, block_size] =
      arg;
  return {reinterpret_cast<uint8_t*>(codes),
          reinterpret_cast<void*>(scales),
          rows,
          codes_stride,
          scales_stride,
          static_cast<Format>(format),
          keeps_small,
          block_size};
}

Rounding rounding_from(SeedArg seed) { return {seed.has_value(), seed.value_or(0)}; }

// A kernel that computes no scale may be cut anywhere. This keeps the cuts on cache lines, and
// between the blocks of a residual.
constexpr int64_t kAnyBlock = 128;

void encode(const std::string& isa, int threads, int64_t count, ValuesArg values, CodedArg target,
            SeedArg seed, bool keep_scales) {
  const EncodeJob job{values_from(values), coded_from(target), rounding_from(seed), keep_scales};
  run(kernels_for(isa).encode, job, count, keep_scales ? kAnyBlock : job.target.block_size,
      threads);
}

void decode(const std::string& isa, int threads, int64_t count, CodedArg source, float weight,
            ValuesArg target) {
  const DecodeJob job{coded_from(source), weight, values_from(target), false};
  const bool rotates = job.source.format == Format::kInt8 || job.source.format == Format::kInt2;
  run(kernels_for(isa).decode, job, count, rotates ? job.source.block_size : kAnyBlock, threads);
}

// The threads share the segments as if they lay end to end.
void transcode(const std::string& isa, int threads, uintptr_t table, int64_t length,
               StageArg settings, uintptr_t addresses, uintptr_t scratch, SeedArg seed) {
  const auto kernel = kernels_for(isa).transcode;
  const Stage stage = std::apply(
      [](int format, auto... rest) { return Stage{static_cast<Format>(format), rest...}; },
      settings);
  const auto* const segments = reinterpret_cast<const Segment*>(table);
  const int64_t block_size = stage.block_size ? stage.block_size : kAnyBlock;
  int64_t count = 0;
  for (int64_t index = 0; index < length; ++index) count += segments[index].numel;
  in_parallel(count, block_size, threads, [&](int64_t begin, int64_t end, float* tile) {
    for (int64_t index = 0, at = 0; index < length && at < end; at += segments[index++].numel) {
      const SegmentJob job{stage, segments[index], reinterpret_cast<const uintptr_t*>(addresses),
                           scratch, rounding_from(seed)};
      run_blocks(kernel, job, job.segment.numel, stage.width ? stage.width : block_size, begin - at,
                 end - at, tile);
    }
  });
}

// `kinds` has the dtypes of the parameters and the gradients, and the storage of each moment.
void adam(const std::string& isa, int threads, uintptr_t table, uintptr_t due, int64_t length,
          std::array<int, 4> kinds) {
  const auto kernel = kernels_for(isa).adam;
  const auto* const tensors = reinterpret_cast<const AdamTensor*>(table);
  const auto pointer = [](uintptr_t address) { return reinterpret_cast<float*>(address); };
  int64_t count = 0;
  for (int64_t index = 0; index < length; ++index) count += tensors[index].numel;
  in_parallel(count, kMomentBlock, threads, [&](int64_t begin, int64_t end, float* tile) {
    for (int64_t index = 0, at = 0; index < length && at < end; at += tensors[index++].numel) {
      const AdamTensor& of = tensors[index];
      const AdamDue& now = reinterpret_cast<const AdamDue*>(due)[index];
      const AdamJob job{{pointer(of.parameter), Dtype(kinds[0])},
                        {pointer(now.gradient), Dtype(kinds[1])},
                        {pointer(of.first), pointer(of.first_scales), Storage(kinds[2])},
                        {pointer(of.second), pointer(of.second_scales), Storage(kinds[3])},
                        pointer(of.most),
                        now.factors,
                        random_bits(random_bits(uint32_t(now.step)) + uint32_t(of.numel))};
      run_blocks(kernel, job, of.numel, kMomentBlock, begin - at, end - at, tile);
    }
  });
}

}  // namespace
}  // namespace msamp

PYBIND11_MODULE(_C, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("instruction_sets", &msamp::instruction_sets);
  module.def("encode", &msamp::encode, without_gil);
  module.def("decode", &msamp::decode, without_gil);
  module.def("transcode", &msamp::transcode, without_gil);
  module.def("adam", &msamp::adam, without_gil);
}
