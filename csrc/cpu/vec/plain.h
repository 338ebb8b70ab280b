// The portable fallback, for any little-endian processor. It uses no intrinsics. vec.h documents these names.
#pragma once

constexpr int kTileVectors = 2, kTileTokens = 2, kSuperBlockTokens = 1;
constexpr int kAttentionVectors = 2, kAttentionRows = 4;
constexpr bool kSignedDot = true, kMixedSignDot = false;
template <int Bits> constexpr int kNarrowSteps = 0;

#if defined(__FP_FAST_FMAF) || defined(__aarch64__)

constexpr bool kFastFma = true;

INLINE Floats fma(Floats a, Floats b, Floats c) {
    return each_lane<Floats>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

#else

constexpr bool kFastFma = false;

using Doubles = double __attribute__((vector_size(16)));

// Returns a + b "rounded to odd": an inexact sum is truncated, and its last bit is set. Rounding that to a float gives
// the same as rounding the exact sum.
INLINE Doubles add_rounding_to_odd(Doubles a, Doubles b) {
    using Longs = uint64_t __attribute__((vector_size(16)));
    Doubles sum = a + b;
    Doubles part = sum - a;
    Doubles error = (a - (sum - part)) + (b - part);
    Doubles magnitude = Doubles(Longs(error) << 1 >> 1);
    Longs inexact = Longs(magnitude > 0.) >> 63;  // An infinite sum has NaN as its error, and stays as it is.
    Longs rounded_away_from_zero = (Longs(error) ^ Longs(sum)) >> 63 & inexact;
    return Doubles((Longs(sum) - rounded_away_from_zero) | inexact);
}

// The product of two floats is exact as a double.
__attribute__((noinline, const)) Floats fma(Floats a, Floats b, Floats c) {
    Doubles low = add_rounding_to_odd(Doubles{a[0], a[1]} * Doubles{b[0], b[1]}, Doubles{c[0], c[1]});
    Doubles high = add_rounding_to_odd(Doubles{a[2], a[3]} * Doubles{b[2], b[3]}, Doubles{c[2], c[3]});
    return Floats{float(low[0]), float(low[1]), float(high[0]), float(high[1])};
}

#endif

INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
INLINE Ints round_to_ints(Floats a) { return Ints(Words(a + kIntegerFloat) - kIntegerFloatBits); }

INLINE Ints load_u16(const void* from) {
    return each_lane<Ints>([&](int i) { return int32_t(read<uint16_t>(static_cast<const char*>(from) + 2 * i)); });
}
INLINE Ints load_i8(const void* from) {
    return each_lane<Ints>([&](int i) { return int32_t(static_cast<const int8_t*>(from)[i]); });
}
INLINE void store_i8(void* to, Ints a) {
    for (int i = 0; i < kLanes; ++i) static_cast<int8_t*>(to)[i] = int8_t(a[i]);
}

INLINE Floats load_f16(const void* from) {
    Ints half = load_u16(from);
    Ints magnitude = half & 0x7fff;
    Ints normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
    Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
    return Floats(Words(magnitude < 0x400 ? subnormal : normal) | Words(half & 0x8000) << 16);
}

INLINE void store_f16(void* to, Floats a) {
    Ints magnitude = Ints(a) & 0x7fffffff;
    Ints normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;  // ties go to even
    Ints half = magnitude < 113 << 23 ? round_to_ints(Floats(magnitude) * 0x1p24f) : normal;
    half = half > 0x7c00 ? 0x7c00 : half;           // overflow gives infinity
    half = magnitude > 0x7f800000 ? 0x7e00 : half;  // NaN stays NaN
    half |= Ints(a) >> 16 & 0x8000;
    for (int i = 0; i < kLanes; ++i) write(static_cast<char*>(to) + 2 * i, uint16_t(half[i]));
}

INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
    using Bytes = uint8_t __attribute__((vector_size(16)));
    Bytes bytes = Bytes(nibbles);
    for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
    return Ints(bytes);
}

template <int Bits> INLINE Ints dot(Ints sums, Ints codes, Ints bytes) {
    using Shorts = int16_t __attribute__((vector_size(16)));
    auto even = [](Ints words) { return Shorts(Words(words) << 8) >> 8; };
    auto odd = [](Ints words) { return Shorts(words) >> 8; };
    Ints pairs = Ints(even(codes) * even(bytes) + odd(codes) * odd(bytes));
    return sums + (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16);
}

INLINE Ints widen(Ints sums) { return sums; }
