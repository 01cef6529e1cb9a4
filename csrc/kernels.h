// What the kernels take, and the table of them that each instruction set fills in.
#pragma once

#include <cstdint>

namespace msamp {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };
enum class Format { kE4M3, kE5M2, kInt8, kE2M1, kInt2 };

// A contiguous run of real numbers.
struct Values {
  void* data;
  Dtype dtype;
};

// Rows of codes, with a scale for each block. Strides count bytes.
struct Coded {
  uint8_t* codes;
  void* scales;
  int64_t rows;
  int64_t codes_stride;
  int64_t scales_stride;
  Format format;
  bool keeps_small;  // See msamp/_kernels/blocks.py.
  int64_t block_size;
};

// Value i of a stochastic run takes its random bits from `seed + i`.
struct Rounding {
  bool stochastic;
  uint32_t seed;
};

struct EncodeJob {
  Values values;
  Coded target;
  Rounding rounding;
  bool keep_scales;  // Use the target's scales rather than compute them.
};

// target = (or +=) weight * the sum of the source's rows.
struct DecodeJob {
  Coded source;
  float weight;
  Values target;
  bool add;
};

// A table of segments, and what holds for all of them. msamp/_kernels/segments.py has the meanings.
constexpr int64_t kCoded = -1, kBytes = -2, kAmax = -3, kNone = -4;
constexpr int64_t kScratch = 0, kAmaxes = 1;

struct Operand {
  int64_t tensor, at, type, scales_at;
};

struct Segment {
  int64_t numel, noise, amax_at, power_of_two, float16, feeds;
  Operand source, target, other;
};

struct Stage {
  Format format;
  bool keeps_small;
  int64_t block_size;  // Zero: one scale for each tensor.
  int64_t width;       // If not zero, blocks start anew after this many values.
  int64_t rows, row_bytes;
  float weight, shrink, divisor, feedback, most_owed;
  bool differences;
};

struct SegmentJob {
  const Stage& stage;
  const Segment& segment;
  const uintptr_t* addresses;
  uintptr_t scratch;
  Rounding rounding;
};

// One of Adam's moments. Unless it is float32, each `kMomentBlock` values share a scale.
// In one byte, the first is E4M3 and the second a `ByteRoot`.
enum class Storage { kFloat32, kFloat16, kByte, kNibble };
constexpr int64_t kMomentBlock = 128;

struct Moment {
  void* data;
  float* scales;
  Storage storage;
};

// The fields of `Factors` in msamp/_kernels/moments.py.
struct AdamFactors {
  float l2, beta1, gain1, beta2, gain2, step_size, eps, decay;
};

// A row of each of the two tables in msamp/_kernels/adam.py.
struct AdamTensor {
  int64_t numel;
  uintptr_t parameter, first, first_scales, second, second_scales, most;
};

struct AdamDue {
  uintptr_t gradient;
  int64_t step;
  AdamFactors factors;
};

// Updates the parameter and both moments. Block b takes its random bits from `seed + b`.
struct AdamJob {
  Values parameter;
  Values gradient;
  Moment exp_avg;
  Moment exp_avg_sq;
  void* most;  // For AMSGrad, the largest second moment so far, in bfloat16. Or null.
  AdamFactors factors;
  uint32_t seed;
};

// Kernels work through a run in strips, which stay in the L1 cache between their steps.
constexpr int64_t kStripValues = 1024;
constexpr int64_t kStripBlocks = 32;

// The length of a strip of whole blocks: one block if that is longer than `kStripValues`.
static constexpr int64_t strip_size(int64_t block_size) {
  const int64_t blocks = kStripValues / block_size;
  return block_size * (blocks < 1 ? 1 : blocks > kStripBlocks ? kStripBlocks : blocks);
}

// Each kernel handles values [begin, end). One that computes scales or rotates gets whole blocks.
// `tile` has room for three strips.
struct Kernels {
  void (*encode)(const EncodeJob&, int64_t begin, int64_t end, float* tile);
  void (*decode)(const DecodeJob&, int64_t begin, int64_t end, float* tile);
  void (*transcode)(const SegmentJob&, int64_t begin, int64_t end, float* tile);
  void (*adam)(const AdamJob&, int64_t begin, int64_t end, float* tile);
};

extern const Kernels kPortableKernels;
#ifdef MSAMP_HAS_AVX2
extern const Kernels kAvx2Kernels;
#endif

}  // namespace msamp
