// AArch64 NEON with the dot-product extension, and optionally i8mm. vec.h documents these names.
#pragma once

constexpr int kTileVectors = 4, kTileTokens = 4, kSuperBlockTokens = 2;
constexpr int kAttentionVectors = 4, kAttentionRows = 6;
constexpr bool kFastFma = true;
constexpr bool kSignedDot = true, kMixedSignDot = false;
template <int Bits> constexpr int kNarrowSteps = 0;

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// NEON's own instructions treat NaN and the sign of zero differently from x86's.
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
INLINE Ints round_to_ints(Floats a) { return vcvtnq_s32_f32(a); }

INLINE Floats load_f16(const void* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
INLINE Ints load_u16(const void* from) { return Ints(vmovl_u16(read<uint16x4_t>(from))); }
INLINE Ints load_i8(const void* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from)))));
}
INLINE void store_f16(void* to, Floats a) { write(to, vcvt_f16_f32(a)); }
INLINE void store_i8(void* to, Ints a) {
    int16x4_t shorts = vmovn_s32(a);
    write(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
    return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(nibbles)));
}

template <int Bits> INLINE Ints dot(Ints sums, Ints codes, Ints bytes) {
    return vdotq_s32(sums, int8x16_t(codes), int8x16_t(bytes));
}

INLINE Ints widen(Ints sums) { return sums; }
