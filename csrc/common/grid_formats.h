// The readers of the IQ1, IQ2 and IQ3 formats, whose weights are entries of a grid, with signs.
//
// A "group" is 32 weights, and so four or eight entries. Packing keeps a block's size, but moves its bits so that one
// scalar load gives an index. The block's scale is at byte 0. Besides `scale`, each format defines:
//
//   kCodes                      Maps a nibble (the sign in its top bit, the magnitude below) to its code.
//   index(row, group, at)       Where entry `at` of a group is in the grid's table.
//   high_bits(block, group)     If the table holds pairs, bit `at` says whether entry `at` is the second of its pair.
//   signs(block, group)         Bit j of each nibble is for that nibble of the weights 8 * j to 8 * j + 7.
//
// A backend defines each_row(block, body), which gives every row of `block` the result of body(that row alone), and
// word_bits(row, offset, first, count), which reads some bits of a word of that row.
#pragma once

#include "formats.h"
#include "grids.h"

namespace stoker {
namespace {

template <class F, class Base, class Grid> struct GridQuant : Base {
    static constexpr bool kHasGrid = true;

    static INLINE Ints group_codes(auto block, int group, int word) {
        int at = word * 4 / Grid::kValues;
        Words entry = each_row(block, [&](auto row) INLINE_LAMBDA {
            return kGridTable<Grid>.words[F::index(row, group, at)];
        });
        if constexpr (Grid::kPaired) {
            entry >>= Words(F::high_bits(block, group)) * Grid::kPairShift >> at & Grid::kPairShift;
            entry &= Grid::kValues == 4 ? 0x07070707 : 0x33333333;
        }
        Words signs = Words(F::signs(block, group));
        if constexpr (Grid::kValues == 4) {
            return look_up(F::kCodes, Ints(entry) | byte_bits(Ints(signs), word / 2 + word % 2 * 4, 1, 3));
        } else {
            return look_up(F::kCodes, byte_bits(Ints(entry | (signs << (3 - at) & 0x88888888)), word % 2 * 4, 4));
        }
    }
    static INLINE Ints codes(auto block, int word) { return group_codes(block, word >> 3, word & 7); }
};

// Returns the block's scale times unit * (2 * multiple + 1).
INLINE Floats odd_scale(auto block, Ints multiple, float unit) {
    return block.half(0) * unit * to_floats(multiple + multiple + 1);
}

// In some formats, eight weights have an even number of negative signs, so the eighth is not stored. That frees the top
// nibble of a group's signs for another field. Packing stores that field XORed with the eighth signs, and so the XOR of
// all nibbles is the field.
INLINE Ints spare_nibble(Ints word) {
    Words folded = Words(word);
    UNROLL for (int shift = 16; shift >= 4; shift /= 2) folded ^= folded << shift;
    return Ints(folded >> 28);
}
INLINE Ints even_signs(Ints word) { return word ^ spare_nibble(word) << 28; }

// Indices of one byte start at byte 2.
INLINE uint32_t byte_index(auto row, int first, int at) { return word_bits(row, 2 + first + (at & 4), at % 4 * 8, 8); }

// Indices of ten bits take the 48 bytes from `offset` on: a word for each group's first three, and then two bytes for
// each group's last. The top bits of those two fields make a spare byte.
INLINE uint32_t ten_bit_index(auto row, int offset, int group, int at) {
    return at < 3 ? word_bits(row, offset + 4 * group, 10 * at, 10) : row.u16(offset + 32 + 2 * group) & 1023;
}
INLINE Ints spare_byte(auto block, int offset, int group) {
    return Ints(Words(block.word(offset + 4 * group)) >> 30) << 6 | block.u16(offset + 32 + 2 * group) >> 10;
}

struct IQ3_S : GridQuant<IQ3_S, Quantized<Format::IQ3_S, 5, 16>, Iq3SGrid> {
    static constexpr uint8_t kCodes[16] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};
    static INLINE uint32_t index(auto row, int group, int at) { return byte_index(row, 8 * group, at); }
    static INLINE Ints high_bits(auto block, int group) { return block.i8(66 + group); }
    static INLINE Ints signs(auto block, int group) { return block.word(74 + 4 * group); }
    static INLINE Floats scale(auto block, int sub) { return odd_scale(block, block.word(106) >> 4 * sub & 15, 1); }
};

struct IQ3_XXS : GridQuant<IQ3_XXS, Quantized<Format::IQ3_XXS, 6, 32>, Iq3XxsGrid> {
    static constexpr uint8_t kCodes[16] = {34, 38, 42, 46, 50, 54, 58, 63, 30, 26, 22, 18, 14, 10, 6, 1};
    static INLINE uint32_t index(auto row, int group, int at) { return byte_index(row, 8 * group, at); }
    static INLINE Ints signs(auto block, int group) { return even_signs(block.word(66 + 4 * group)); }
    static INLINE Floats scale(auto block, int sub) {
        return odd_scale(block, spare_nibble(block.word(66 + 4 * sub)), 0.5f);
    }
};

template <Format Id, int SubValues> struct Iq2Quant : Quantized<Id, 7, 64, SubValues> {
    static constexpr uint8_t kCodes[16] = {64 + 8, 64 + 25, 64 + 43, 0, 0, 0, 0, 0, 64 - 8, 64 - 25, 64 - 43};
    static INLINE uint32_t index(auto row, int group, int at) { return byte_index(row, 4 * group, at); }
    static INLINE Ints signs(auto block, int group) { return even_signs(block.word(34 + 4 * group)); }
};

struct IQ2_S : GridQuant<IQ2_S, Iq2Quant<Format::IQ2_S, 16>, Iq2SGrid> {
    static INLINE uint32_t index(auto row, int group, int at) { return ten_bit_index(row, 2, group, at); }
    static INLINE Ints signs(auto block, int group) { return block.word(50 + 4 * group); }
    static INLINE Floats scale(auto block, int sub) {
        return odd_scale(block, spare_byte(block, 2, sub >> 1) >> (sub & 1) * 4 & 15, 0.125f);
    }
};

struct IQ2_XS : GridQuant<IQ2_XS, Iq2Quant<Format::IQ2_XS, 16>, Iq2XsGrid> {
    static INLINE Ints high_bits(auto block, int group) { return spare_nibble(block.word(34 + 4 * group)); }
    static INLINE Floats scale(auto block, int sub) {
        return odd_scale(block, block.i8(66 + (sub >> 1)) >> (sub & 1) * 4 & 15, 0.125f);
    }
};

struct IQ2_XXS : GridQuant<IQ2_XXS, Iq2Quant<Format::IQ2_XXS, 32>, Iq2XxsGrid> {
    static INLINE Floats scale(auto block, int sub) {
        return odd_scale(block, spare_nibble(block.word(34 + 4 * sub)), 0.125f);
    }
};

// In the IQ1 formats, an entry chooses -1, 0 or 1, and the sign is that of an added eighth. The levels count eighths.
template <Format Id, int SubValues> struct Iq1Quant : Quantized<Id, 5, 16, SubValues> {
    static constexpr int kIndicesAt = FormatSize<Id>::kBytes - 48;
    static constexpr uint8_t kCodes[16] = {16 - 7, 16 + 1, 16 + 9, 0, 0, 0, 0, 0, 16 - 9, 16 - 1, 16 + 7};
    static INLINE uint32_t index(auto row, int group, int at) { return ten_bit_index(row, kIndicesAt, group, at); }
    static INLINE Ints high_bits(auto block, int group) { return spare_byte(block, kIndicesAt, group); }
};

// The top bits of the sub-blocks' 3-bit scales are at byte 2, and their other bits at byte 4.
struct IQ1_M : GridQuant<IQ1_M, Iq1Quant<Format::IQ1_M, 16>, Iq1Grid> {
    static INLINE Ints signs(auto block, int group) { return Ints(Words(high_bits(block, group) >> 4) * 0x11111111); }
    static INLINE Floats scale(auto block, int sub) {
        return odd_scale(block, (block.u16(2) << 2 >> sub & 4) | (block.word(4) >> 2 * sub & 3), 0.125f);
    }
};

struct IQ1_S : GridQuant<IQ1_S, Iq1Quant<Format::IQ1_S, 32>, Iq1Grid> {
    static INLINE Ints signs(auto block, int group) { return -(high_bits(block, group) >> 7); }
    static INLINE Floats scale(auto block, int sub) { return odd_scale(block, high_bits(block, sub) >> 4 & 7, 0.125f); }
};

}  // namespace
}  // namespace stoker
