// The portable fallback, for any little-endian processor. It uses no intrinsics. vec.h documents these names.
#pragma once

constexpr int kTileVectors = 2, kTileTokens = 2;
constexpr int kAttentionVectors = 2, kAttentionRows = 4;
constexpr bool kFusedMultiplyAdd = false;
constexpr bool kSignedDot = true;
template <int Bits> constexpr int kNarrowSteps = 0;

template <class Vector, class Lane> INLINE Vector each_lane(Lane lane) {
    return Vector{lane(0), lane(1), lane(2), lane(3)};
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
INLINE float reduce_max(Floats a) { return scalar_max(scalar_max(a[0], a[1]), scalar_max(a[2], a[3])); }
INLINE float reduce_add(Floats a) { return (a[0] + a[1]) + (a[2] + a[3]); }
INLINE int32_t reduce_add(Ints a) { return a[0] + a[1] + a[2] + a[3]; }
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

template <int Bits> INLINE Ints dot(Ints sums, Ints codes, Ints activations) {
    using Shorts = int16_t __attribute__((vector_size(16)));
    auto even = [](Ints bytes) { return Shorts(Words(bytes) << 8) >> 8; };
    auto odd = [](Ints bytes) { return Shorts(bytes) >> 8; };
    Ints pairs = Ints(even(codes) * even(activations) + odd(codes) * odd(activations));
    return sums + (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16);
}

INLINE Ints widen(Ints sums) { return sums; }
