// The register tile of int8 dot products, which the matmul and attention share.
#pragma once

#include "vec.h"

namespace stoker {
namespace {

// Says which operand of a tile has the codes of `dot`. The other has its signed bytes.
enum class CodesIn { Lanes, Rows };

// 8-bit codes are stored with 128 added. This returns them as dot<8> takes them.
INLINE Ints dot_operand(Ints codes) { return kSignedDot ? codes ^ int32_t(0x80808080) : codes; }

#if defined(STOKER_i8mm)
// One instruction multiplies two rows by two lanes, eight bytes deep. It is signed, so it takes codes on either side.
template <int Depth, int Rows, int Vectors, class Lanes>
INLINE void add_matrix_dots(Ints (&sums)[Rows][Vectors], int first, Lanes lanes, const int8_t* rows, int stride) {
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
                const int8_t* bytes = rows + r * stride + 4 * word;
                int8x16_t pair = vcombine_s8(vld1_s8(bytes), vld1_s8(bytes + stride));
                sums[r][v] = vmmlaq_s32(sums[r][v], pair, low);
                sums[r + 1][v] = vmmlaq_s32(sums[r + 1][v], pair, high);
            }
        }
    }
    interleave();
}
#endif

// Adds `Depth` words of four byte products, from word `first` on, to each sum. lanes(word, v) returns that word for
// each lane of vector v, and row r has its words at rows + r * stride.
template <int Bits, int Depth, CodesIn Codes, int Rows, int Vectors, class Lanes>
INLINE void add_dots(Ints (&sums)[Rows][Vectors], int first, Lanes lanes, const int8_t* rows, int stride) {
#if defined(STOKER_i8mm)
    if constexpr (Rows % 2 == 0) return add_matrix_dots<Depth>(sums, first, lanes, rows, stride);
#endif
    auto add_words = [&]<int Count>(Ints (&to)[Rows][Vectors], int start) INLINE_LAMBDA {
        UNROLL for (int step = 0; step < Count; ++step) {
            Ints words[Vectors];
            UNROLL for (int v = 0; v < Vectors; ++v) words[v] = lanes(start + step, v);
            UNROLL for (int r = 0; r < Rows; ++r) {
                Ints word = splat(read<int32_t>(rows + r * stride + 4 * (start + step)));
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
