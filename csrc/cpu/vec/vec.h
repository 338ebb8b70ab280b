// The SIMD layer, which is all that the kernels know about an instruction set. Arithmetic comes from the compiler's
// vector extensions. One small header per instruction set defines loads, stores, reductions and these names:
//
//   kTileVectors, kTileTokens          The shape of the matmul's register tile.
//   kAttentionVectors, kAttentionRows  The shape of attention's register tile.
//   kFusedMultiplyAdd                  Whether `fma` rounds only once.
//   dot<Bits>(sums, codes, bytes)      Adds four byte products to each lane. The codes are unsigned and below 2^Bits.
//   kSignedDot                         Whether dot<8> takes signed codes instead.
//   kNarrowSteps<Bits>                 If not 0, `dot` keeps 16-bit sums, which need `widen` after this many calls.
//   look_up(table, nibbles)            Replaces each byte, which must be below 16, with its entry in the table.
//
// This code is compiled once per instruction set. It therefore lives in an unnamed namespace and calls no inline
// function of the standard library: the linker keeps one copy of such a function, and might pick one with instructions
// that the processor lacks.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if defined(STOKER_avx512) || defined(STOKER_avx2)
#include <immintrin.h>
#elif defined(STOKER_neon)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace stoker {
namespace {

#if defined(STOKER_avx512)
constexpr int kLanes = 16;
#elif defined(STOKER_avx2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

// Near 1.5 * 2^23, consecutive floats differ by exactly 1. Adding a small integer to the bits adds it to the value.
constexpr float kIntegerFloat = 0x1.8p23f;
constexpr int32_t kIntegerFloatBits = 0x4b400000;

template <class T> constexpr T scalar_min(T a, T b) { return b < a ? b : a; }
template <class T> constexpr T scalar_max(T a, T b) { return a < b ? b : a; }
constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

// An unaligned load and store of any type.
template <class T> INLINE T read(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}
template <class T> INLINE void write(void* to, T value) { __builtin_memcpy(to, &value, sizeof value); }

#if defined(STOKER_avx512)
#include "avx512.h"
#elif defined(STOKER_avx2)
#include "avx2.h"
#elif defined(STOKER_neon)
#include "neon.h"
#else
#include "plain.h"
#endif

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value - Ints{}; }
INLINE Floats to_floats(Ints a) { return __builtin_convertvector(a, Floats); }
INLINE Floats abs(Floats a) { return Floats(Ints(a) & 0x7fffffff); }
INLINE Floats clamp(Floats a, float low, float high) { return min(splat(high), max(splat(low), a)); }
INLINE Floats load_bf16(const void* from) { return Floats(Words(load_u16(from)) << 16); }

INLINE Ints lane_numbers() {
    static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Ints>(numbers);
}

// Returns e^x to about 2 ulp. x is clamped to +-60, so that products of the result do not become slow denormals.
INLINE Floats exponential(Floats x) {
    x = clamp(x, -60.f, 60.f);
    // e^x = 2^n * e^r, where n = round(x / ln 2) and r = x - n * ln 2. The low bits of `shifted` hold n.
    Floats shifted = fma(x, splat(1.44269504f), splat(kIntegerFloat));
    Floats n = shifted - kIntegerFloat;
    Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
    constexpr float taylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
    Floats series = splat(1.f / 720);
    UNROLL for (float coefficient : taylor) series = fma(series, r, splat(coefficient));
    return Floats(Words(series) + (Words(shifted) << 23));
}

// Turns a run-time count into a template argument: calls body.operator()<min(count, Max)>(). `count` is at least 1.
template <int Max, class Body> INLINE void with_count(int count, Body body) {
    if constexpr (Max > 1) {
        if (count < Max) return with_count<Max - 1>(count, body);
    }
    body.template operator()<Max>();
}

}  // namespace
}  // namespace stoker
