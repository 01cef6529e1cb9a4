// The kernels for AVX2 with F16C. This is the only file that is compiled with those instructions.
#include <immintrin.h>

#include "adam.h"
#include "codec.h"
#include "segments.h"

namespace msamp {
namespace {

// Eight lanes, with the interface of `Scalar`.
struct Avx2 {
  using F = float __attribute__((vector_size(32)));
  using U = uint32_t __attribute__((vector_size(32)));
  static constexpr int kWidth = 8;

  static U bits(F value) { return U(value); }
  static F floats(U value) { return F(value); }
  static U splat(uint32_t value) { return U{} + value; }
  static U count_from(uint32_t first) { return U{0, 1, 2, 3, 4, 5, 6, 7} + first; }
  static U min(U a, U b) { return U(_mm256_min_epu32(__m256i(a), __m256i(b))); }
  static U max(U a, U b) { return U(_mm256_max_epu32(__m256i(a), __m256i(b))); }
  static uint32_t largest(U value) {
    __m128i half = _mm_max_epu32(lower(value), upper(value));
    half = _mm_max_epu32(half, _mm_shuffle_epi32(half, 0b01001110));
    return _mm_cvtsi128_si32(_mm_max_epu32(half, _mm_shuffle_epi32(half, 0b10110001)));
  }
  static U truncate(F value) { return U(_mm256_cvttps_epi32(value)); }
  static F sqrt(F value) { return _mm256_sqrt_ps(value); }

  static U load(const uint32_t* from) {
    return U(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
  static F load(const float* from) { return _mm256_loadu_ps(from); }
  static F load(const BFloat16* from) { return F(U(_mm256_cvtepu16_epi32(load16(from))) << 16); }
  static F load(const Float16* from) { return _mm256_cvtph_ps(load16(from)); }
  static F load(const ShortFloat16* from) {
    const __m128i codes =
        _mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
    return _mm256_cvtph_ps(_mm_slli_epi16(codes, 7) & _mm_set1_epi16(~0x4000));
  }

  static void store(float* to, F value) { _mm256_storeu_ps(to, value); }
  static void store(BFloat16* to, F value) {
    const U rounded = nearest_bfloat16<Avx2>(value);
    store16(to, _mm_packus_epi32(lower(rounded), upper(rounded)));
  }
  static void store(Float16* to, F value) {
    store16(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }

  static void store_toward_zero(BFloat16* to, F value) {
    const U halves = bits(value) >> 16;
    store16(to, _mm_packus_epi32(lower(halves), upper(halves)));
  }
  static void store_toward_zero(Float16* to, F value) {
    store16(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_ZERO));
  }
  static void store_toward_zero(ShortFloat16* to, F value) {
    // Adding the magnitude to itself moves it up next to the sign.
    const __m128i halves = _mm256_cvtps_ph(value, _MM_FROUND_TO_ZERO);
    const __m128i codes = _mm_add_epi16(halves, halves & _mm_set1_epi16(0x7FFF));
    const __m128i upper_bytes = _mm_set1_epi64x(0x0F0D0B0907050301);
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_shuffle_epi8(codes, upper_bytes));
  }

  // Both formats fit in a float16, subnormals included, and the processor can widen that.
  template <class Fmt, class Use>
  static void for_decoded(const uint8_t* codes, int64_t count, float scale, Use use) {
    const float factor = Fmt::kHasInfinity ? scale : scale * 256.0f;
    int64_t i = 0;
    if ((Scalar::bits(factor) & ~kSignBit) < kInfinityBits) {
#pragma GCC unroll 2
      for (; i + 16 <= count; i += 16) {
        const U halves = U(as_float16<Fmt>(_mm256_cvtepi8_epi16(load16(codes + i))));
        use(Avx2{}, i, _mm256_cvtph_ps(lower(halves)) * factor);
        use(Avx2{}, i + 8, _mm256_cvtph_ps(upper(halves)) * factor);
      }
    }
    if (i == count) return;
    Scalar::for_decoded<Fmt>(codes + i, count - i, scale,
                             [&](Scalar one, int64_t j, float value) { use(one, i + j, value); });
  }

  template <class Make>
  static void store_codes(uint8_t* to, int64_t count, Make make) {
    int64_t i = 0;
    for (; i + 32 <= count; i += 32) {
      const Code<U> a = make(Avx2{}, i), b = make(Avx2{}, i + 8);
      const Code<U> c = make(Avx2{}, i + 16), d = make(Avx2{}, i + 24);
      store32(to + i, {narrow(a.magnitude, b.magnitude), narrow(a.sign, b.sign)},
              {narrow(c.magnitude, d.magnitude), narrow(c.sign, d.sign)});
    }
    Scalar::store_codes(to + i, count - i, [=](Scalar one, int64_t j) { return make(one, i + j); });
  }

  // The hot path of every collective. It finishes `nearest_code` on 16 lanes at a time.
  template <class Fmt>
  static void store_nearest(uint8_t* to, const float* values, int64_t count, float factor) {
    constexpr int kShift = 7 - Fmt::kMantissaBits;  // Of the code in a float32's upper half.
    const auto sixteen = [=](int64_t i) {
      const U a = bits(load(values + i) * factor), b = bits(load(values + i + 8) * factor);
      const auto add_halves = [=](U scaled) {
        const __m256i sum = __m256i(anchored<Fmt, Avx2>(scaled & ~kSignBit));
        return U(_mm256_madd_epi16(sum, _mm256_set1_epi32(1 << 16 | 1 << kShift)));
      };
      const __m256i shifted = _mm256_sub_epi16(__m256i(narrow(add_halves(a), add_halves(b))),
                                               _mm256_set1_epi16(kLowestAnchor<Fmt> >> 16));
      return Code<U>{U(_mm256_srli_epi16(shifted, kShift)), narrow(a, b)};
    };
    int64_t i = 0;
    for (; i + 32 <= count; i += 32) store32(to + i, sixteen(i), sixteen(i + 16));
    if (i < count) Scalar::store_nearest<Fmt>(to + i, values + i, count - i, factor);
  }

 private:
  static __m128i lower(U value) { return _mm256_castsi256_si128(__m256i(value)); }
  static __m128i upper(U value) { return _mm256_extracti128_si256(__m256i(value), 1); }
  static __m128i load16(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  static void store16(void* to, __m128i value) {
    _mm_storeu_si128(static_cast<__m128i*>(to), value);
  }

  // Turns sign-extended codes into float16: the value in E5M2, and value / 256 in E4M3.
  template <class Fmt>
  static __m256i as_float16(__m256i codes) {
    if (Fmt::kHasInfinity) return _mm256_slli_epi16(codes, 8);
    // E4M3 has one exponent bit fewer, so a copy of the sign lands in float16's highest. That bit
    // must be clear, except in NaN: the one code where adding one carries into it.
    const __m256i shifted = _mm256_slli_epi16(codes, 7);
    return shifted ^
           (_mm256_add_epi16(shifted, _mm256_set1_epi16(0x80)) & _mm256_set1_epi16(0x4000));
  }

  // Narrows to 16 bits. The saturation is signed, which keeps a sign bit.
  static U narrow(U a, U b) { return U(_mm256_packs_epi32(__m256i(a), __m256i(b))); }

  // Stores twice 16 narrowed codes, and undoes the shuffle that packing leaves.
  static void store32(uint8_t* to, Code<U> a, Code<U> b) {
    const __m256i signs = _mm256_packs_epi16(__m256i(a.sign), __m256i(b.sign));
    const __m256i codes = _mm256_packs_epi16(__m256i(a.magnitude), __m256i(b.magnitude)) |
                          (signs & _mm256_set1_epi8(-128));
    const __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm256_permutevar8x32_epi32(codes, in_order));
  }
};

}  // namespace

const Kernels kAvx2Kernels = {encode<Avx2>, decode<Avx2>, transcode<Avx2>, adam<Avx2>};

}  // namespace msamp
