// The register tile of int8 dot products, which the matmul and attention share.
#pragma once

#include "vec.h"

namespace stoker {
namespace {

// Says which operand of a tile has the codes of `dot`. The other has its signed bytes.
enum class CodesIn { Lanes, Rows };

// 8-bit codes are stored with 128 added. This returns them as dot<8> takes them.
INLINE Ints dot_operand(Ints codes) { return kSignedDot ? codes ^ int32_t(0x80808080) : codes; }

// The operand of a tile whose words are each repeated in all lanes. The strides are in bytes.
struct RowWords {
    const void* data;
    ptrdiff_t row_stride, word_stride = 4;

    INLINE const int8_t* at(int row, int word) const {
        return static_cast<const int8_t*>(data) + row * row_stride + word * word_stride;
    }
    INLINE int32_t operator()(int row, int word) const { return read<int32_t>(at(row, word)); }
#if defined(STOKER_i8mm)
    // Returns two words of one row, and then the same two of the next. Either the words or the rows are adjacent.
    INLINE int8x16_t two_by_two(int row, int word) const {
        if (word_stride == 4) return vcombine_s8(vld1_s8(at(row, word)), vld1_s8(at(row + 1, word)));
        int32x2x2_t pairs = vzip_s32(read<int32x2_t>(at(row, word)), read<int32x2_t>(at(row, word + 1)));
        return int8x16_t(vcombine_s32(pairs.val[0], pairs.val[1]));
    }
#endif
};

#if defined(STOKER_i8mm)
// One instruction multiplies two rows by two lanes, eight bytes deep. It is signed, so it takes codes on either side.
template <int Depth, int Rows, int Vectors, class Lanes>
INLINE void add_matrix_dots(Ints (&sums)[Rows][Vectors], int first, Lanes lanes, RowWords rows) {
    auto low_halves = [](Ints a, Ints b) { return Ints(vzip1q_s64(int64x2_t(a), int64x2_t(b))); };
    auto high_halves = [](Ints a, Ints b) { return Ints(vzip2q_s64(int64x2_t(a), int64x2_t(b))); };
    // This interleaves each pair of rows as the instruction needs it. Doing so again restores the order.
    auto interleave = [&]() INLINE_LAMBDA {
        UNROLL for (int r = 0; r < Rows; r += 2) {
            UNROLL for (int v = 0; v < Vectors; ++v) {
                Ints low = low_halves(sums[r][v], sums[r + 1][v]);
                sums[r + 1][v] = high_halves(sums[r][v], sums[r + 1][v]);
                sums[r][v] = low;
            }
        }
    };
    interleave();
    UNROLL for (int step = 0; step < Depth; step += 2) {
        int word = first + step;
        UNROLL for (int v = 0; v < Vectors; ++v) {
            Ints even = lanes(word, v), odd = lanes(word + 1, v);
            int8x16_t low = int8x16_t(vzip1q_s32(even, odd)), high = int8x16_t(vzip2q_s32(even, odd));
            UNROLL for (int r = 0; r < Rows; r += 2) {
                int8x16_t pair = rows.two_by_two(r, word);
                sums[r][v] = vmmlaq_s32(sums[r][v], pair, low);
                sums[r + 1][v] = vmmlaq_s32(sums[r + 1][v], pair, high);
            }
        }
    }
    interleave();
}
#endif

// Adds `Depth` words of four byte products, from word `first` on, to each sum. lanes(word, v) returns that word for
// each lane of vector v.
template <int Bits, int Depth, CodesIn Codes, int Rows, int Vectors, class Lanes>
INLINE void add_dots(Ints (&sums)[Rows][Vectors], int first, Lanes lanes, RowWords rows) {
#if defined(STOKER_i8mm)
    if constexpr (Rows % 2 == 0) return add_matrix_dots<Depth>(sums, first, lanes, rows);
#endif
    auto add_words = [&]<int Count>(Ints (&to)[Rows][Vectors], int start) INLINE_LAMBDA {
        UNROLL for (int step = 0; step < Count; ++step) {
            Ints words[Vectors];
            UNROLL for (int v = 0; v < Vectors; ++v) words[v] = lanes(start + step, v);
            UNROLL for (int r = 0; r < Rows; ++r) {
                Ints word = splat(rows(r, start + step));
                UNROLL for (int v = 0; v < Vectors; ++v) {
                    to[r][v] = Codes == CodesIn::Lanes ? dot<Bits>(to[r][v], words[v], word)
                                                       : dot<Bits>(to[r][v], word, words[v]);
                }
            }
        }
    };
    constexpr int kNarrow = scalar_min(kNarrowSteps<Bits>, Depth);
    if constexpr (kNarrow == 0) {
        add_words.template operator()<Depth>(sums, first);
    } else {
        UNROLL for (int word = 0; word < Depth; word += kNarrow) {
            Ints narrow[Rows][Vectors] = {};
            add_words.template operator()<kNarrow>(narrow, first + word);
            UNROLL for (int r = 0; r < Rows; ++r) {
                UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += widen(narrow[r][v]);
            }
        }
    }
}

}  // namespace
}  // namespace stoker
