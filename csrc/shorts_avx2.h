// A block of the int2 format in eight AVX2 registers, with the interface of `PlainShorts`.
#pragma once

#include <immintrin.h>

#include "two_bits.h"

namespace msamp {
namespace {

template <class L>
struct Avx2Shorts {
  __m256i at[8];

  static Avx2Shorts rounded(const float* values, float factor) {
    Avx2Shorts block;
    each([&](int i) {
      const auto whole = [=](int from) {
        return __m256i(L::round(L::load(values + from) * factor));
      };
      block.at[i] =
          _mm256_permute4x64_epi64(_mm256_packs_epi32(whole(16 * i), whole(16 * i + 8)), 0xD8);
    });
    return block;
  }
  // A code picks a byte from a table, into the upper half of its lane.
  static Avx2Shorts unpacked(const uint8_t* codes, int low, int high) {
    const __m256i words = load(codes);
    const __m256i table = _mm256_set1_epi32(
        int32_t(low | high << 8 | uint8_t(-low) << 16 | uint32_t(uint8_t(-high)) << 24));
    Avx2Shorts block;
    each([&](int i) {
      const __m256i code = _mm256_srli_epi16(words, 2 * i) & _mm256_set1_epi16(3);
      block.at[i] = _mm256_srai_epi16(_mm256_shuffle_epi8(table, _mm256_slli_epi16(code, 8)), 8);
    });
    return block;
  }

  // It looks at each run's first two values.
  bool may_have_zero_run() const {
    __m256i least = at[0];
    each([&](int i) { least = _mm256_min_epu32(least, at[i]); });
    const __m256i is_zero = _mm256_cmpeq_epi32(least, _mm256_setzero_si256());
    return _mm256_movemask_epi8(is_zero) & 0x00010001;
  }
  void flip(const int16_t* signs) {
    each([&](int i) { at[i] = _mm256_sign_epi16(at[i], load(signs + 16 * i)); });
  }
  void shift(int bits) {
    each([&](int i) { at[i] = _mm256_mulhrs_epi16(at[i], _mm256_set1_epi16(0x8000 >> bits)); });
  }
  // Three steps between registers, three more once each half is transposed, and one between halves.
  void mix() {
    between_registers();
    __m256i a[8], b[8];
    each([&](int i) {
      const __m256i x = at[i & 6], y = at[i | 1];
      a[i] = i & 1 ? _mm256_unpackhi_epi16(x, y) : _mm256_unpacklo_epi16(x, y);
    });
    each([&](int i) {
      const __m256i x = a[(i & 4) | (i >> 1 & 1)], y = a[(i & 4) | 2 | (i >> 1 & 1)];
      b[i] = i & 1 ? _mm256_unpackhi_epi32(x, y) : _mm256_unpacklo_epi32(x, y);
    });
    each([&](int i) {
      const __m256i x = b[i >> 1], y = b[4 | i >> 1];
      at[i] = i & 1 ? _mm256_unpackhi_epi64(x, y) : _mm256_unpacklo_epi64(x, y);
    });
    between_registers();
    const __m256i halves = _mm256_set_m128i(_mm_set1_epi16(-1), _mm_set1_epi16(1));
    each([&](int i) {
      at[i] = _mm256_add_epi16(_mm256_permute2x128_si256(at[i], at[i], 1),
                               _mm256_sign_epi16(at[i], halves));
    });
  }
  int32_t energy() const {
    __m256i total = _mm256_setzero_si256();
    each([&](int i) { total = _mm256_add_epi32(total, _mm256_madd_epi16(at[i], at[i])); });
    return _mm_cvtsi128_si32(sums(total, total));
  }
  // The block's norm is so bounded that eight magnitudes add up to less than 2^16.
  Totals pack(int limit, uint8_t* codes) const {
    const __m256i zero = _mm256_setzero_si256(), bound = _mm256_set1_epi16(int16_t(limit));
    __m256i all = zero, upper = zero, words = zero;
    each([&](int i) {
      const __m256i value = at[i], magnitude = _mm256_abs_epi16(value);
      const __m256i is_upper = _mm256_cmpgt_epi16(magnitude, bound);
      all = _mm256_add_epi16(all, magnitude);
      upper = _mm256_add_epi16(upper, magnitude & is_upper);
      // The average with a mask shifts right, and brings the mask's bit in at the top.
      words = _mm256_avg_epu16(_mm256_avg_epu16(words, is_upper), _mm256_srai_epi16(value, 15));
    });
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(codes), words);
    const auto wide = [](__m256i halves) {
      return _mm256_add_epi32(_mm256_srli_epi32(halves, 16), halves & _mm256_set1_epi32(0xFFFF));
    };
    const __m128i found = sums(wide(all), wide(upper));
    return {_mm_cvtsi128_si32(found), _mm_extract_epi32(found, 1)};
  }
  template <class Use>
  void for_floats(float factor, Use use) const {
    const auto real = [=](__m128i half) {
      return typename L::F(_mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(half))) * factor;
    };
    each([&](int i) {
      use(L{}, 16 * i, real(_mm256_castsi256_si128(at[i])));
      use(L{}, 16 * i + 8, real(_mm256_extracti128_si256(at[i], 1)));
    });
  }

 private:
  template <class Body>
  static void each(Body body) {
    body(0), body(1), body(2), body(3), body(4), body(5), body(6), body(7);
  }
  static __m256i load(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }
  // The first two lanes have the sums of the arguments' lanes.
  static __m128i sums(__m256i a, __m256i b) {
    const __m256i halves = _mm256_hadd_epi32(a, b);
    const __m128i pairs =
        _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    return _mm_hadd_epi32(pairs, pairs);
  }
  void between_registers() {
    const auto butterflies = [&](int step) {
      each([&](int i) {
        if (i & step) return;
        const __m256i low = at[i], high = at[i | step];
        at[i] = _mm256_add_epi16(low, high), at[i | step] = _mm256_sub_epi16(low, high);
      });
    };
    butterflies(1), butterflies(2), butterflies(4);
  }
};

}  // namespace
}  // namespace msamp
