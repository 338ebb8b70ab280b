// One reader for each weight format, except those of grid_formats.h. A quantized weight is
// scale * (code - kOffset) + minimum.
//
// Here "block" always means a quantization block. A sub-block is the kSubValues consecutive values that share a scale.
// A backend passes a block whose methods word, u16, i8 and half read a field, given its byte offset within a GGUF
// block. A reader has these functions:
//
//   codes(block, word)                      The codes of values 4 * word to 4 * word + 3, one byte each.
//   scale(block, sub), minimum(block, sub)  The scale and minimum of a sub-block.
//   value(block)                            The weight itself, for a float format.
#pragma once

#include "constants.h"

namespace stoker {
namespace {

// Extracts `count` bits, starting at bit `from`, of every byte, and shifts them to bit `to`.
INLINE Ints byte_bits(Ints word, int from, int count, int to = 0) {
    Words moved = from >= to ? Words(word) >> (from - to) : Words(word) << (to - from);
    return Ints(moved & (((1u << count) - 1) << to) * 0x01010101u);
}

// Reads four of 32 codes that share 16 bytes. The low nibbles hold the first 16 codes, and the high nibbles the rest.
INLINE Ints nibbles(auto block, int offset, int word) {
    return byte_bits(block.word(offset + word % 4 * 4), word / 4 * 4, 4);
}

template <Format Id> struct FormatSize {
    static constexpr int kValues = kFormats[int(Id)].values, kBytes = kFormats[int(Id)].bytes;
    static constexpr int kFirstWord = kBytes % 4;  // the offset of the first field of four bytes
    static constexpr bool kHasGrid = false;
};

template <Format Id, int Bits, int Offset, int SubValues = 32> struct Quantized : FormatSize<Id> {
    static constexpr int kBits = Bits, kOffset = Offset, kSubValues = SubValues;
    static constexpr bool kHasMinimum = Offset == 0;
    static INLINE Floats scale(auto block, int) { return block.half(0); }
    static INLINE Floats minimum(auto block, int) { return block.half(2); }
};

struct F32 : FormatSize<Format::F32> {
    static INLINE Floats value(auto block) { return as_floats(Words(block.word(0))); }
};

struct F16 : FormatSize<Format::F16> {
    static INLINE Floats value(auto block) { return block.half(0); }
};

struct BF16 : FormatSize<Format::BF16> {
    static INLINE Floats value(auto block) { return as_floats(Words(block.u16(0)) << 16); }
};

// Unlike in GGUF, the codes are unsigned: packing adds 128.
struct Q8_0 : Quantized<Format::Q8_0, 8, 128> {
    static INLINE Ints codes(auto block, int word) { return block.word(2 + 4 * word); }
};

struct Q4_0 : Quantized<Format::Q4_0, 4, 8> {
    static INLINE Ints codes(auto block, int word) { return nibbles(block, 2, word); }
};

struct Q4_1 : Quantized<Format::Q4_1, 4, 0> {
    static INLINE Ints codes(auto block, int word) { return nibbles(block, 4, word); }
};

// Unlike in GGUF, packing puts the fifth bit of value 4 * word + i in bit `word` of byte i.
template <Format Id, int Offset, int HighBitsAt> struct FiveBitQuant : Quantized<Id, 5, Offset> {
    static INLINE Ints codes(auto block, int word) {
        return nibbles(block, HighBitsAt + 4, word) | byte_bits(block.word(HighBitsAt), word, 1, 4);
    }
};
using Q5_0 = FiveBitQuant<Format::Q5_0, 16, 2>;
using Q5_1 = FiveBitQuant<Format::Q5_1, 0, 4>;

// The IQ4 codebook (kvalues_iq4nl in ggml), plus 128 to make it unsigned.
constexpr uint8_t kIq4Levels[] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

struct IQ4_NL : Quantized<Format::IQ4_NL, 8, 128> {
    static INLINE Ints codes(auto block, int word) { return look_up(kIq4Levels, nibbles(block, 2, word)); }
};

struct IQ4_XS : Quantized<Format::IQ4_XS, 8, 128> {
    static INLINE Ints codes(auto block, int word) {
        return look_up(kIq4Levels, nibbles(block, 8 + word / 8 * 16, word % 8));
    }
    static INLINE Floats scale(auto block, int sub) {
        Ints low = block.word(4) >> 4 * sub & 15;
        Ints high = block.u16(2) >> 2 * sub & 3;
        return block.half(0) * to_floats((low | high << 4) - 32);
    }
};

// The super-block of Q4_K and Q5_K: eight sub-blocks, whose 6-bit scales and minimums are packed into 12 bytes.
template <Format Id, int Bits> struct KQuant : Quantized<Id, Bits, 0> {
    static INLINE Ints codes(auto block, int word) {
        int sub = word / 8;
        int offset = word % 8 * 4;
        Ints low = byte_bits(block.word((Bits == 4 ? 16 : 48) + sub / 2 * 32 + offset), sub % 2 * 4, 4);
        return Bits == 4 ? low : low | byte_bits(block.word(16 + offset), sub, 1, 4);
    }
    // Returns a sub-block's 6-bit scale if `kind` is 0, and its 6-bit minimum if `kind` is 1.
    static INLINE Floats six_bits(auto block, int sub, int kind) {
        Ints first = block.word(4 + 4 * kind);
        Ints four_subs = sub < 4 ? first : byte_bits(block.word(12), 4 * kind, 4) | byte_bits(first, 6, 2, 4);
        return to_floats(four_subs >> sub % 4 * 8 & 63);
    }
    static INLINE Floats scale(auto block, int sub) { return block.half(0) * six_bits(block, sub, 0); }
    static INLINE Floats minimum(auto block, int sub) { return -block.half(2) * six_bits(block, sub, 1); }
};
using Q4_K = KQuant<Format::Q4_K, 4>;
using Q5_K = KQuant<Format::Q5_K, 5>;

struct Q6_K : Quantized<Format::Q6_K, 6, 32, 16> {
    static constexpr int kFirstWord = 0;
    static INLINE Ints codes(auto block, int word) {
        int half = word / 32;
        int quarter = word / 8 % 4;
        int offset = word % 8 * 4;
        return byte_bits(block.word(half * 64 + quarter % 2 * 32 + offset), quarter / 2 * 4, 4) |
               byte_bits(block.word(128 + half * 32 + offset), quarter * 2, 2, 4);
    }
    static INLINE Floats scale(auto block, int sub) {
        return block.half(208) * to_floats(block.i8(192 + sub));
    }
};

// Reads four of the 256 two-bit codes that start at `offset`, and shifts them to bit `to`.
INLINE Ints two_bits(auto block, int offset, int word, int to = 0) {
    return byte_bits(block.word(offset + word / 32 * 32 + word % 8 * 4), word / 8 % 4 * 2, 2, to);
}

struct Q2_K : Quantized<Format::Q2_K, 2, 0, 16> {
    static INLINE Ints codes(auto block, int word) { return two_bits(block, 16, word); }
    // Returns a sub-block's 4-bit scale if `kind` is 0, and its 4-bit minimum if `kind` is 1.
    static INLINE Floats four_bits(auto block, int sub, int kind) {
        return to_floats(block.word(sub / 4 * 4) >> (sub % 4 * 8 + 4 * kind) & 15);
    }
    static INLINE Floats scale(auto block, int sub) { return block.half(80) * four_bits(block, sub, 0); }
    static INLINE Floats minimum(auto block, int sub) { return -block.half(82) * four_bits(block, sub, 1); }
};

// The codes are multiplied by 4 and the scales divided by it, which is exact, so that IQ1_M's tiles serve it too.
struct Q3_K : Quantized<Format::Q3_K, 5, 16, 16> {
    static constexpr int kFirstWord = 0;
    static INLINE Ints codes(auto block, int word) {
        return two_bits(block, 32, word, 2) | byte_bits(block.word(word % 8 * 4), word / 8, 1, 4);
    }
    static INLINE Floats scale(auto block, int sub) {
        Ints four_subs = byte_bits(block.word(96 + sub / 4 % 2 * 4), sub / 8 * 4, 4) |
                         byte_bits(block.word(104), sub / 4 * 2, 2, 4);
        return block.half(108) * 0.25f * to_floats((four_subs >> sub % 4 * 8 & 63) - 32);
    }
};

// Twice the values of the 4-bit float E2M1, plus 16 to make them unsigned.
constexpr uint8_t kE2m1Levels[] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

struct MXFP4 : Quantized<Format::MXFP4, 5, 16> {
    static INLINE Ints codes(auto block, int word) { return look_up(kE2m1Levels, nibbles(block, 1, word)); }
    // The scale is 2^(exponent - 128), which is a denormal for the exponents 0 and 1.
    static INLINE Floats scale(auto block, int) {
        Ints exponent = block.i8(0) & 255;
        return as_floats(Words(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23));
    }
};

template <class F> constexpr bool kIsFloat = F::kValues == 1;
template <class F> constexpr bool kUnderFourBits = 2 * F::kBytes < F::kValues;  // for each weight in the file

template <class F> INLINE size_t strip_bytes(int columns) {
    return size_t(unsigned(columns) / F::kValues) * F::kBytes * kStripRows;
}

}  // namespace
}  // namespace stoker
