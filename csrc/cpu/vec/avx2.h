// AVX2 with FMA and F16C. vec.h documents these names.
#pragma once

constexpr int kTileVectors = 2, kTileTokens = 4;
constexpr int kAttentionVectors = 2, kAttentionRows = 6;
constexpr bool kFusedMultiplyAdd = true;
constexpr bool kSignedDot = true;
// One call of `dot` adds at most 2 * 127 * (2^Bits - 1) to a 16-bit sum.
template <int Bits> constexpr int kNarrowSteps = 128 >> Bits;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Ints round_to_ints(Floats a) { return Ints(_mm256_cvtps_epi32(a)); }

template <class Vector, class Combine> INLINE auto reduce(Vector a, Combine combine) {
    a = combine(a, Vector(_mm256_permute2f128_ps(__m256(a), __m256(a), 1)));
    a = combine(a, Vector(_mm256_permute_ps(__m256(a), 0x4e)));
    return combine(a, Vector(_mm256_permute_ps(__m256(a), 0xb1)))[0];
}
INLINE float reduce_max(Floats a) { return reduce(a, max); }
INLINE float reduce_add(Floats a) { return reduce(a, [](Floats x, Floats y) { return x + y; }); }
INLINE int32_t reduce_add(Ints a) { return reduce(a, [](Ints x, Ints y) { return x + y; }); }

INLINE Floats load_f16(const void* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE Ints load_u16(const void* from) { return Ints(_mm256_cvtepu16_epi32(read<__m128i>(from))); }
INLINE Ints load_i8(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
INLINE void store_f16(void* to, Floats a) { write(to, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT)); }
INLINE void store_i8(void* to, Ints a) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(a)), _mm256_extracti128_si256(__m256i(a), 1));
    _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
    return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(nibbles)));
}

INLINE Ints widen(Ints sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }

template <int Bits> INLINE Ints dot(Ints sums, Ints codes, Ints activations) {
    __m256i w = __m256i(codes), a = __m256i(activations);
    if constexpr (Bits == 8) {
        // Codes up to 255 would saturate the 16-bit sums, so they are signed, and their sign moves to the activations.
        sums += widen(Ints(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(a, w))));
    } else {
        sums = Ints(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(w, a)));
    }
    asm("" : "+x"(sums));  // Stops the compiler from reassociating the additions into a tree that spills registers.
    return sums;
}
