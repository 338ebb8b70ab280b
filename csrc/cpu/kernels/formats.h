// How each weight format is read. A quantized weight is scale * (code - kOffset) + minimum.
//
// A "run" is the kRun consecutive values that share a scale. `codes(block, word)` gives values 4 * word to
// 4 * word + 3 of the block as one byte each, and `scale(block, run)` that run's scale, both for kLanes rows.
#pragma once

#include "../kernels.h"
#include "../vec/vec.h"

namespace stoker {
namespace {

// One block of the kLanes rows that start at `row` of a strip. Offsets are those of the block in a GGUF file.
template <class Byte> struct BlockAt {
    Byte* base;
    int row;

    INLINE Byte* field(int offset, int size) const { return base + offset * kStripRows + row * size; }
    INLINE Ints word(int offset) const { return read<Ints>(field(offset, 4)); }
    INLINE Floats half(int offset) const { return load_f16(field(offset, 2)); }
};
using Block = BlockAt<const uint8_t>;

// `count` bits from bit `from` of every byte, moved to bit `to`.
INLINE Ints byte_bits(Ints word, int from, int count, int to = 0) {
    Words moved = from >= to ? Words(word) >> (from - to) : Words(word) << (to - from);
    return Ints(moved & (((1u << count) - 1) << to) * 0x01010101u);
}

// 32 values in 16 bytes: the low nibbles hold the first half.
INLINE Ints nibbles(Block block, int offset, int word) {
    return byte_bits(block.word(offset + word % 4 * 4), word / 4 * 4, 4);
}

template <Format Id> struct Sized {
    static constexpr int kValues = kFormats[int(Id)].values, kBytes = kFormats[int(Id)].bytes;
};

template <Format Id, int Bits, int Offset, int Run = 32> struct Quantized : Sized<Id> {
    static constexpr int kBits = Bits, kOffset = Offset, kRun = Run;
    static constexpr bool kHasMinimum = Offset == 0;
    static INLINE Floats scale(Block block, int) { return block.half(0); }
    static INLINE Floats minimum(Block block, int) { return block.half(2); }
};

struct F32 : Sized<Format::F32> {
    static INLINE Floats value(Block block) { return Floats(block.word(0)); }
};

struct F16 : Sized<Format::F16> {
    static INLINE Floats value(Block block) { return block.half(0); }
};

struct BF16 : Sized<Format::BF16> {
    static INLINE Floats value(Block block) { return load_bf16(block.field(0, 2)); }
};

// Packing has made the codes unsigned.
struct Q8_0 : Quantized<Format::Q8_0, 8, 128> {
    static INLINE Ints codes(Block block, int word) { return block.word(2 + 4 * word); }
};

struct Q4_0 : Quantized<Format::Q4_0, 4, 8> {
    static INLINE Ints codes(Block block, int word) { return nibbles(block, 2, word); }
};

struct Q4_1 : Quantized<Format::Q4_1, 4, 0> {
    static INLINE Ints codes(Block block, int word) { return nibbles(block, 4, word); }
};

// Packing has moved the fifth bit of value 4 * word + i to bit `word` of byte i.
template <Format Id, int Offset, int HighBits> struct FiveBits : Quantized<Id, 5, Offset> {
    static INLINE Ints codes(Block block, int word) {
        return nibbles(block, HighBits + 4, word) | byte_bits(block.word(HighBits), word, 1, 4);
    }
};
using Q5_0 = FiveBits<Format::Q5_0, 16, 2>;
using Q5_1 = FiveBits<Format::Q5_1, 0, 4>;

// The IQ4 levels, plus 128.
constexpr uint8_t kIq4Levels[] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

struct IQ4_NL : Quantized<Format::IQ4_NL, 8, 128> {
    static INLINE Ints codes(Block block, int word) { return look_up(kIq4Levels, nibbles(block, 2, word)); }
};

struct IQ4_XS : Quantized<Format::IQ4_XS, 8, 128> {
    static INLINE Ints codes(Block block, int word) {
        return look_up(kIq4Levels, nibbles(block, 8 + word / 8 * 16, word % 8));
    }
    static INLINE Floats scale(Block block, int run) {
        Ints low = block.word(4) >> 4 * run & 15, high = load_u16(block.field(2, 2)) >> 2 * run & 3;
        return block.half(0) * to_floats((low | high << 4) - 32);
    }
};

// Eight runs whose 6-bit scales and minimums share 12 bytes.
template <Format Id, int Bits> struct SuperBlock : Quantized<Id, Bits, 0> {
    static INLINE Ints codes(Block block, int word) {
        int run = word / 8, offset = word % 8 * 4;
        Ints low = byte_bits(block.word((Bits == 4 ? 16 : 48) + run / 2 * 32 + offset), run % 2 * 4, 4);
        return Bits == 4 ? low : low | byte_bits(block.word(16 + offset), run, 1, 4);
    }
    static INLINE Floats six_bits(Block block, int run, int kind) {
        Ints first = block.word(4 + 4 * kind);
        Ints four_runs = run < 4 ? first : byte_bits(block.word(12), 4 * kind, 4) | byte_bits(first, 6, 2, 4);
        return to_floats(four_runs >> run % 4 * 8 & 63);
    }
    static INLINE Floats scale(Block block, int run) { return block.half(0) * six_bits(block, run, 0); }
    static INLINE Floats minimum(Block block, int run) { return -block.half(2) * six_bits(block, run, 1); }
};
using Q4_K = SuperBlock<Format::Q4_K, 4>;
using Q5_K = SuperBlock<Format::Q5_K, 5>;

struct Q6_K : Quantized<Format::Q6_K, 6, 32, 16> {
    static INLINE Ints codes(Block block, int word) {
        int half = word / 32, quarter = word / 8 % 4, offset = word % 8 * 4;
        return byte_bits(block.word(half * 64 + quarter % 2 * 32 + offset), quarter / 2 * 4, 4) |
               byte_bits(block.word(128 + half * 32 + offset), quarter * 2, 2, 4);
    }
    static INLINE Floats scale(Block block, int run) {
        return block.half(208) * to_floats(load_i8(block.field(192 + run, 1)));
    }
};

template <class F> constexpr bool kIsFloat = F::kValues == 1;

// Calls body.operator()<F>() with the reader of a format.
template <class Body> INLINE void with_format(Format format, Body body) {
#define X(name, values, bytes) \
    case Format::name: return body.template operator()<name>();
    switch (format) { STOKER_FORMATS(X) }
#undef X
}

template <class F> INLINE size_t strip_bytes(int columns) {
    return size_t(columns / F::kValues) * F::kBytes * kStripRows;
}

}  // namespace
}  // namespace stoker
