// AVX2 with FMA and F16C, and optionally AVX-VNNI. vec.h documents these names.
#pragma once

constexpr int kTileVectors = 2, kTileTokens = 4, kSuperBlockTokens = 2;
constexpr int kAttentionVectors = 2, kAttentionRows = 6;
constexpr bool kFastFma = true;
constexpr bool kMixedSignDot = true;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Ints round_to_ints(Floats a) { return Ints(_mm256_cvtps_epi32(a)); }

INLINE Floats load_f16(const void* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE Ints load_u16(const void* from) { return Ints(_mm256_cvtepu16_epi32(read<__m128i>(from))); }
INLINE Ints load_i8(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
INLINE void store_f16(void* to, Floats a) { write(to, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT)); }
INLINE void store_i8(void* to, Ints a) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(a)), _mm256_extracti128_si256(__m256i(a), 1));
    _mm_storeu_si64(to, _mm_shuffle_epi8(shorts, _mm_set1_epi64x(0x0e0c0a0806040200)));
}

INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
    return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(nibbles)));
}

#if defined(STOKER_avxvnni)

constexpr bool kSignedDot = false;
template <int Bits> constexpr int kNarrowSteps = 0;

INLINE Ints widen(Ints sums) { return sums; }

template <int Bits> INLINE Ints dot(Ints sums, Ints codes, Ints bytes) {
#if defined(STOKER_AVXVNNI_TWIN)
    asm("vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(bytes));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(bytes));
#endif
    return sums;
}

#else

constexpr bool kSignedDot = true;
// One call of `dot` adds at most 2 * 127 * (2^Bits - 1) to a 16-bit sum.
template <int Bits> constexpr int kNarrowSteps = Bits < 7 ? 128 >> Bits : 0;

INLINE Ints widen(Ints sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }

template <int Bits> INLINE Ints dot(Ints sums, Ints codes, Ints bytes) {
    __m256i w = __m256i(codes), a = __m256i(bytes);
    if constexpr (Bits == 8) {
        // Codes up to 255 would saturate the 16-bit sums, so they are signed, and their sign moves to the bytes.
        sums += widen(Ints(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(a, w))));
    } else if constexpr (Bits == 7) {
        sums += widen(Ints(_mm256_maddubs_epi16(w, a)));
    } else {
        sums = Ints(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(w, a)));
    }
    asm("" : "+x"(sums));  // Stops the compiler from reassociating the additions into a tree that spills registers.
    return sums;
}

#endif
