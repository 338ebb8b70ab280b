// AVX-512 with VNNI. vec.h documents these names.
#pragma once

constexpr int kTileVectors = 2, kTileTokens = 6, kSuperBlockTokens = 6;
constexpr int kAttentionVectors = 2, kAttentionRows = 12;
constexpr bool kFastFma = true;
constexpr bool kSignedDot = false, kMixedSignDot = true;
template <int Bits> constexpr int kNarrowSteps = 0;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Ints round_to_ints(Floats a) { return Ints(_mm512_cvtps_epi32(a)); }

INLINE Floats load_f16(const void* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
INLINE Ints load_u16(const void* from) { return Ints(_mm512_cvtepu16_epi32(read<__m256i>(from))); }
INLINE Ints load_i8(const void* from) { return Ints(_mm512_cvtepi8_epi32(read<__m128i>(from))); }
INLINE void store_f16(void* to, Floats a) { write(to, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT)); }
INLINE void store_i8(void* to, Ints a) { write(to, _mm512_cvtepi32_epi8(__m512i(a))); }

INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
    return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(nibbles)));
}

template <int Bits> INLINE Ints dot(Ints sums, Ints codes, Ints bytes) {
    // With the intrinsic, GCC copies the sums to another register and back at every step.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(bytes));
    return sums;
}

INLINE Ints widen(Ints sums) { return sums; }
