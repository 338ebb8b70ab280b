// The SIMD layer, which is all that the kernels know about an instruction set. Arithmetic comes from the compiler's
// vector extensions. One small header per instruction set defines loads, stores and these names:
//
//   kTileVectors, kTileTokens          The shape of the matmul's register tile.
//   kSuperBlockTokens                  The most tokens of a tile that also has registers to unpack a super-block.
//   kAttentionVectors, kAttentionRows  The shape of attention's register tile.
//   fma(a, b, c)                       a * b + c, rounded once.
//   kFastFma                           Whether `fma` is an instruction, and not emulated.
//   max(a, b), min(a, b)               Both return b if the two are equal or one is NaN.
//   store_i8(to, a)                    Stores the low byte of each lane, whose value is from -128 to 255.
//   dot<Bits>(sums, codes, bytes)      Adds four byte products to each lane. The codes are unsigned and below 2^Bits.
//   kSignedDot                         Whether dot<8> takes signed codes instead.
//   kMixedSignDot                      Whether `dot` multiplies unsigned by signed bytes. If so, dot<7> also takes codes
//                                      up to 255, provided that codes 2i and 2i + 1 add up to at most 256. If not, it
//                                      also takes signed codes. The bytes must always be within ±127.
//   kNarrowSteps<Bits>                 If not 0, `dot` keeps 16-bit sums, which need `widen` after this many calls.
//   look_up(table, nibbles)            Replaces each byte, which must be below 16, with its entry in the table.
//
// This code is compiled once per instruction set. It therefore lives in an unnamed namespace and calls no inline
// function of the standard library: the linker keeps one copy of such a function, and might pick one with instructions
// that the processor lacks.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "../../common/constants.h"

// An instruction set that only adds a dot product shares the header of the one that it extends.
#if defined(STOKER_avxvnni)
#define STOKER_avx2
#elif defined(STOKER_i8mm)
#define STOKER_neon
#endif

#if defined(STOKER_avx512) || defined(STOKER_avx2)
#include <immintrin.h>
#elif defined(STOKER_neon)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define NO_UNROLL _Pragma("GCC unroll 1")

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

// Builds a vector from lane(0), lane(1) and so on. Assigning the lanes one by one compiles to much slower code.
template <class Vector, class Lane, class... Known> INLINE Vector each_lane(Lane lane, Known... known) {
    if constexpr (4 * sizeof...(Known) == sizeof(Vector)) {
        return Vector{known...};
#if defined(STOKER_avx512)
    } else if constexpr (sizeof(Vector) == 64) {  // Sixteen values at once would spill registers.
        using Half = uint32_t __attribute__((vector_size(32)));
        __m512i low = _mm512_castsi256_si512(__m256i(each_lane<Half>(lane)));
        Half high = each_lane<Half>([&](int i) INLINE_LAMBDA { return lane(8 + i); });
        return Vector(_mm512_inserti64x4(low, __m256i(high), 1));
#endif
    } else {
        return each_lane<Vector>(lane, known..., lane(int(sizeof...(Known))));
    }
}

INLINE void prefetch_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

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
INLINE Floats as_floats(Words bits) { return Floats(bits); }
INLINE Words as_words(Floats a) { return Words(a); }
INLINE Floats abs(Floats a) { return Floats(Ints(a) & 0x7fffffff); }
INLINE Floats clamp(Floats a, float low, float high) { return min(splat(high), max(splat(low), a)); }

// Returns x * 2^n, given n + kIntegerFloat, whose low bits hold n.
INLINE Floats times_power_of_two(Floats x, Floats shifted) {
    return as_floats(as_words(x) + (as_words(shifted) << 23));
}

INLINE Ints lane_numbers() {
    static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Ints>(numbers);
}

// Exchanges each lane i with lane i ^ Distance.
template <int Distance, class Vector> INLINE Vector swap_lanes(Vector a) {
#if defined(__clang__)
    Vector swapped = a;
    UNROLL for (int i = 0; i < kLanes; ++i) swapped[i] = a[i ^ Distance];
    return swapped;
#else
    return __builtin_shuffle(a, lane_numbers() ^ Distance);
#endif
}

// Combines the two halves of the lanes, then the halves of those, and so on. Every lane receives the result.
template <int Distance = kLanes / 2, class Vector, class Combine> INLINE Vector reduce(Vector a, Combine combine) {
    a = combine(a, swap_lanes<Distance>(a));
    if constexpr (Distance > 1) a = reduce<Distance / 2>(a, combine);
    return a;
}
INLINE Floats reduce_max(Floats a) {
    return reduce(a, [](Floats x, Floats y) INLINE_LAMBDA { return max(x, y); });
}
// The larger of two magnitudes. Unlike `max`, it never drops a NaN, whose bits are above those of any magnitude.
INLINE Floats max_magnitude(Floats a, Floats b) { return Floats(Words(a) > Words(b) ? Words(a) : Words(b)); }
INLINE float reduce_max_magnitude(Floats a) {
    return reduce(a, [](Floats x, Floats y) INLINE_LAMBDA { return max_magnitude(x, y); })[0];
}
// A sum of floats depends on the number of lanes, so kernels use `sum_terms` of math.h for those.
template <class Vector> INLINE Vector reduce_add(Vector a) {
    return reduce(a, [](Vector x, Vector y) INLINE_LAMBDA { return x + y; });
}

// The results of `reduce` for each of `Count` vectors. Reducing them together takes fewer instructions.
template <int Count, class Vector = Floats> struct Reduced {
    static constexpr int kPerVector = scalar_min(Count, kLanes);
    Vector vectors[Count / kPerVector];

    template <class Combine> INLINE Reduced(Vector (&inputs)[Count], Combine combine) {
        UNROLL for (int v = 0; v < Count / kPerVector; ++v) {
            vectors[v] = fold<kLanes / 2, kPerVector>(inputs + v * kPerVector, combine);
        }
    }
    INLINE auto operator[](int i) const { return vectors[i / kPerVector][i % kPerVector * (kLanes / kPerVector)]; }

private:
    // Takes one step of `reduce` for two inputs at a time. The first keeps the lanes whose bit `Distance` is clear, and
    // the second gets the others.
    template <int Distance, int Inputs, class Combine> static INLINE Vector fold(Vector* inputs, Combine combine) {
        Ints is_set = (lane_numbers() & Distance) != 0;
        UNROLL for (int i = 0; i < Inputs / 2; ++i) {
            Vector a = inputs[i], b = inputs[i + Inputs / 2];
            inputs[i] = combine(is_set ? b : a, swap_lanes<Distance>(is_set ? a : b));
        }
        if constexpr (Inputs > 2) return fold<Distance / 2, Inputs / 2>(inputs, combine);
        else if constexpr (Distance > 1) return reduce<Distance / 2>(inputs[0], combine);
        else return inputs[0];
    }
};

// Exchanges lane j of vector i with lane i of vector j.
template <int Distance = kLanes / 2> INLINE void transpose(Floats (&square)[kLanes]) {
    Ints is_set = (lane_numbers() & Distance) != 0;
    UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i & Distance) continue;
        Floats a = square[i], b = square[i + Distance];
        square[i] = is_set ? swap_lanes<Distance>(b) : a;
        square[i + Distance] = is_set ? b : swap_lanes<Distance>(a);
    }
    if constexpr (Distance > 1) transpose<Distance / 2>(square);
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
