// The kernels for AVX2, F16C and FMA. This is the only file that is compiled with those
// instructions.
#include <immintrin.h>

#include "adam.h"
#include "codec.h"
#include "segments.h"
#include "shorts_avx2.h"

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
  template <class Each>
  static U largest_of_each(Each each) {
    const auto merge = [](U a, U b) {
      return max(U(_mm256_shuffle_ps(F(a), F(b), 0b10001000)),
                 U(_mm256_shuffle_ps(F(a), F(b), 0b11011101)));
    };
    const auto four = [=](int i) {
      return __m256i(merge(merge(each(i), each(i + 1)), merge(each(i + 2), each(i + 3))));
    };
    const __m256i a = four(0), b = four(4);
    return max(U(_mm256_blend_epi32(a, b, 0xF0)), U(_mm256_permute2x128_si256(a, b, 0x21)));
  }
  static U truncate(F value) { return U(_mm256_cvttps_epi32(value)); }
  static U round(F value) { return U(_mm256_cvtps_epi32(value)); }
  static F sqrt(F value) { return _mm256_sqrt_ps(value); }
  // Multiplying by one is exact, so these fused operations round as an addition does.
  static F hadamard(F value) {
    value =
        _mm256_fmadd_ps(value, F{1, -1, 1, -1, 1, -1, 1, -1}, _mm256_permute_ps(value, 0b10110001));
    value =
        _mm256_fmadd_ps(value, F{1, 1, -1, -1, 1, 1, -1, -1}, _mm256_permute_ps(value, 0b01001110));
    return _mm256_fmadd_ps(value, F{1, 1, 1, 1, -1, -1, -1, -1},
                           _mm256_permute2f128_ps(value, value, 1));
  }

  static U load(const uint32_t* from) {
    return U(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
  static F load(const float* from) { return _mm256_loadu_ps(from); }
  static F load(const int8_t* from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load8(from)));
  }
  static F load(const BFloat16* from) { return F(U(_mm256_cvtepu16_epi32(load16(from))) << 16); }
  static F load(const Float16* from) { return _mm256_cvtph_ps(load16(from)); }
  static F load(const ByteRoot* from) {
    const __m256i codes = _mm256_cvtepu8_epi32(load8(from));
    const U unless_zero = (U(codes) << ByteRoot::kDroppedBits) + ByteRoot::kOneBits;
    return F(_mm256_sign_epi32(__m256i(unless_zero), codes));
  }
  static F load(const ShortFloat16* from) {
    const __m128i codes = _mm_cvtepi8_epi16(load8(from));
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
  static void store_toward_zero(ByteRoot* to, F value) {
    // The subtraction saturates, so zero stays zero.
    const U kept = bits(value) >> ByteRoot::kDroppedBits;
    const __m128i one = _mm_set1_epi16(ByteRoot::kOneBits >> ByteRoot::kDroppedBits);
    const __m128i halves = _mm_subs_epu16(_mm_packus_epi32(lower(kept), upper(kept)), one);
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(halves, halves));
  }
  static void store_toward_zero(ShortFloat16* to, F value) {
    // Adding the magnitude to itself moves it up next to the sign.
    const __m128i halves = _mm256_cvtps_ph(value, _MM_FROUND_TO_ZERO);
    const __m128i codes = _mm_add_epi16(halves, halves & _mm_set1_epi16(0x7FFF));
    const __m128i upper_bytes = _mm_set1_epi64x(0x0F0D0B0907050301);
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_shuffle_epi8(codes, upper_bytes));
  }

  template <class Fmt, class Use>
  static void for_decoded(const uint8_t* codes, int64_t count, float scale, Use use) {
    int64_t done;
    if constexpr (Fmt::kCodesInAByte == 2) {
      done = decode_e2m1(codes, count, scale, use);
    } else {
      done = decode_fp8<Fmt>(codes, count, scale, use);
    }
    if (done == count) return;
    Scalar::for_decoded<Fmt>(
        codes + done / Fmt::kCodesInAByte, count - done, scale,
        [&](Scalar one, int64_t i, float value) { use(one, done + i, value); });
  }

  template <class Fmt, class Make>
  static void store_codes(uint8_t* to, int64_t count, Make make) {
    int64_t i = 0;
    for (; i + 32 <= count; i += 32) {
      const Code<U> a = make(Avx2{}, i), b = make(Avx2{}, i + 8);
      const Code<U> c = make(Avx2{}, i + 16), d = make(Avx2{}, i + 24);
      store32<Fmt>(to, i, {narrow(a.magnitude, b.magnitude), narrow(a.sign, b.sign)},
                   {narrow(c.magnitude, d.magnitude), narrow(c.sign, d.sign)});
    }
    Scalar::store_codes<Fmt>(to + i / Fmt::kCodesInAByte, count - i,
                             [=](Scalar one, int64_t j) { return make(one, i + j); });
  }

  template <class Make>
  static void store_integers(uint8_t* to, int64_t count, Make make) {
    const auto sixteen = [=](int64_t i) {
      return __m256i(narrow(make(Avx2{}, i), make(Avx2{}, i + 8)));
    };
    int64_t i = 0;
    for (; i + 32 <= count; i += 32) {
      store_bytes(to + i, in_order(_mm256_packs_epi16(sixteen(i), sixteen(i + 16))));
    }
    Scalar::store_integers(to + i, count - i,
                           [=](Scalar one, int64_t j) { return make(one, i + j); });
  }

  // The hot path of every collective. It finishes `nearest_code` on 16 lanes at a time.
  template <class Fmt>
  static bool store_nearest(uint8_t* to, const float* values, int64_t count, float factor) {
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
    __m256i least = _mm256_set1_epi8(2);
    for (; i + 32 <= count; i += 32)
      least = _mm256_min_epu8(least, store32<Fmt>(to, i, sixteen(i), sixteen(i + 16)));
    if (i < count)
      return Scalar::store_nearest<Fmt>(to + i / Fmt::kCodesInAByte, values + i, count - i, factor);
    return !_mm256_testc_si256(least, _mm256_set1_epi8(2));
  }

 private:
  static __m128i lower(U value) { return _mm256_castsi256_si128(__m256i(value)); }
  static __m128i upper(U value) { return _mm256_extracti128_si256(__m256i(value), 1); }
  static __m128i load8(const void* from) {
    return _mm_loadl_epi64(static_cast<const __m128i*>(from));
  }
  static __m128i load16(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  static void store16(void* to, __m128i value) {
    _mm_storeu_si128(static_cast<__m128i*>(to), value);
  }

  static void store_bytes(void* to, __m256i value) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), value);
  }

  // These return how many codes they have done. A code's magnitude picks one of the eight products.
  template <class Use>
  static int64_t decode_e2m1(const uint8_t* codes, int64_t count, float scale, Use use) {
    const F products = F{0.0f, 0.5f, 1.0f, 1.5f, 2.0f, 3.0f, 4.0f, 6.0f} * scale;
    int64_t i = 0;
#pragma GCC unroll 4
    for (; i + 8 <= count; i += 8) {
      uint32_t eight;
      std::memcpy(&eight, codes + i / 2, sizeof eight);
      const U code = splat(eight) >> U{0, 4, 8, 12, 16, 20, 24, 28};
      const U magnitude = U(_mm256_permutevar8x32_ps(products, __m256i(code)));
      use(Avx2{}, i, F(magnitude ^ (code << 28 & kSignBit)));
    }
    return i;
  }

  // Both FP8 formats fit in a float16, subnormals included, and the processor can widen that.
  template <class Fmt, class Use>
  static int64_t decode_fp8(const uint8_t* codes, int64_t count, float scale, Use use) {
    const float factor = Fmt::kHasInfinity ? scale : scale * 256.0f;
    if ((Scalar::bits(factor) & ~kSignBit) >= kInfinityBits) return 0;
    int64_t i = 0;
#pragma GCC unroll 2
    for (; i + 16 <= count; i += 16) {
      const U halves = U(as_float16<Fmt>(_mm256_cvtepi8_epi16(load16(codes + i))));
      use(Avx2{}, i, _mm256_cvtph_ps(lower(halves)) * factor);
      use(Avx2{}, i + 8, _mm256_cvtph_ps(upper(halves)) * factor);
    }
    return i;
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

  // Undoes the shuffle that narrowing twice leaves.
  static __m256i in_order(__m256i bytes) {
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  }

  // Stores twice 16 narrowed codes, as those from `at` on. Returns their magnitudes.
  template <class Fmt>
  static __m256i store32(uint8_t* to, int64_t at, Code<U> a, Code<U> b) {
    const __m256i signs =
        _mm256_packs_epi16(__m256i(a.sign), __m256i(b.sign)) & _mm256_set1_epi8(-128);
    const __m256i magnitudes = _mm256_packs_epi16(__m256i(a.magnitude), __m256i(b.magnitude));
    if constexpr (Fmt::kCodesInAByte == 2) {
      const __m256i codes = in_order(magnitudes | _mm256_srli_epi16(signs, 4));
      const U pairs = U(_mm256_maddubs_epi16(codes, _mm256_set1_epi16(16 << 8 | 1)));
      store16(to + at / 2, _mm_packus_epi16(lower(pairs), upper(pairs)));
    } else {
      store_bytes(to + at, in_order(magnitudes | signs));
    }
    return magnitudes;
  }
};

template <>
struct ShortsOf<Avx2> {
  using Type = Avx2Shorts<Avx2>;
};

}  // namespace

const Kernels kAvx2Kernels = {encode<Avx2>, decode<Avx2>, transcode<Avx2>, adam<Avx2>};

}  // namespace msamp
