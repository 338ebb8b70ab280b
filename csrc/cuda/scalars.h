// The names that the headers in common/ need, for single values, and the reductions over a warp.
#pragma once

#include <intrinsics.h>

#include "../common/constants.h"

#define INLINE_LAMBDA  // NVRTC inlines lambdas without being told to.

namespace stoker {

using Floats = float;
using Ints = int32_t;
using Words = uint32_t;

// As on the CPU, both return b if the two are equal or one is NaN.
template <class T> INLINE constexpr T max(T a, T b) { return a > b ? a : b; }
template <class T> INLINE constexpr T min(T a, T b) { return a < b ? a : b; }
template <class T> INLINE constexpr T clamp(T a, T low, T high) { return min(high, max(low, a)); }
INLINE constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

INLINE float splat(float value) { return value; }
INLINE float to_floats(int value) { return float(value); }
INLINE float abs(float value) { return as_floats(as_words(value) & 0x7fffffff); }
INLINE float infinity() { return as_floats(0x7f800000); }
// The larger of two magnitudes. Unlike `max`, it never drops a NaN, whose bits are above those of any magnitude.
INLINE float max_magnitude(float a, float b) { return as_floats(max(as_words(a), as_words(b))); }
// Rounds a magnitude below 2^22, with ties to even. It is faster than the conversion instruction.
INLINE int round_to_int(float value) { return int(as_words(value + kIntegerFloat) - kIntegerFloatBits); }

// Returns x * 2^n, given n + kIntegerFloat, whose low bits hold n. Adding n to the exponent, as the CPU does, would
// make a NaN finite, because the low bits of a GPU's NaN are set.
INLINE float times_power_of_two(float x, float shifted) {
    return x * as_floats(as_words(1.f) + (as_words(shifted) << 23));
}

template <class T> INLINE T read(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

// Consecutive values that are aligned to their total size, up to 16 bytes, so that few instructions can load them.
template <class T, int Count> struct alignas(min<int>(16, sizeof(T) * Count)) Vector {
    T values[Count];
    INLINE T& operator[](int i) { return values[i]; }
    INLINE const T& operator[](int i) const { return values[i]; }
};
template <class T, int Count> INLINE Vector<T, Count> load(const void* from) {
    return *static_cast<const Vector<T, Count>*>(from);
}
template <class T, int Count> INLINE void store(void* to, Vector<T, Count> values) {
    *static_cast<Vector<T, Count>*>(to) = values;
}

// Replaces each byte, which must be below 16, with its entry in the table.
INLINE int look_up(const uint8_t (&table)[16], int nibbles) {
    auto word = [&](int i) { return table[i] | table[i + 1] << 8 | table[i + 2] << 16 | uint32_t(table[i + 3]) << 24; };
    uint32_t selector = select_bytes(nibbles | nibbles >> 4, 0, 0x4420);
    uint32_t low = select_bytes(word(0), word(4), selector & 0x7777);
    uint32_t high = select_bytes(word(8), word(12), selector & 0x7777);
    return select_bytes(low, high, 0x3210 | (selector >> 1 & 0x4444));
}

// A thread reads one row of a block at a time.
INLINE uint32_t each_row(auto block, auto body) { return body(block); }
INLINE uint32_t word_bits(auto row, int offset, int first, int count) {
    return row.word(offset) >> first & ((1 << count) - 1);
}

constexpr int kWarpLanes = 32;

INLINE int lane_index() { return thread_index() & (kWarpLanes - 1); }
INLINE int warp_index() { return uint32_t(thread_index()) / kWarpLanes; }
INLINE float swap_lanes(float value, int distance) { return as_floats(shuffle_xor(as_words(value), distance)); }

// Adds the 16 parts of a sum by halves. Lanes i and i + 16 hold part i, each of their own half-warp's sum.
INLINE float add_parts(float part) {
    UNROLL for (int distance = kSumParts / 2; distance > 0; distance /= 2) part += swap_lanes(part, distance);
    return part;
}

// Computes a 16-part sum in each half-warp. add(sum, i) returns `sum` plus term i.
template <class Add> INLINE float sum_terms(int count, Add add) {
    float part = 0;
    UNROLL_BY(8) for (int i = lane_index() % kSumParts; i < count; i += kSumParts) part = add(part, i);
    return add_parts(part);
}

// Returns the scale that quantizes a warp's values, given each lane's largest magnitude.
INLINE float quantization_scale(float largest, float floor) {
    return max_magnitude(as_floats(warp_max(as_words(largest))), floor) * (1.f / 127);
}

// A value and an index as one number, which is greater for a greater value, and then for a lower index.
using Rank = uint64_t;

INLINE Rank rank_of(float value, int index) {
    uint32_t bits = as_words(value + 0.f);  // Adding 0 turns -0 into 0.
    return uint64_t(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | uint32_t(~index);
}
INLINE int index_of(Rank rank) { return int(~uint32_t(rank)); }
INLINE float value_of(Rank rank) {
    uint32_t bits = rank >> 32;
    return as_floats(bits >> 31 ? bits & 0x7fffffff : ~bits);
}
INLINE Rank warp_best(Rank rank) {
    uint32_t high = warp_max(uint32_t(rank >> 32));
    return uint64_t(high) << 32 | warp_max(rank >> 32 == high ? uint32_t(rank) : 0);
}

}  // namespace stoker

#include "../common/math.h"
