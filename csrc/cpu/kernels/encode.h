// Quantizes float weights directly into strips. Each lane is one row, so the code reads as if for a single row.
// It uses no fused multiply-add, and so gives the same bytes on every instruction set.
//
// A value is approximated as level * scale + minimum, for an integer level. "Block" means a quantization block.
#pragma once

#include "formats.h"

namespace stoker {
namespace {

using MutableQuantBlock = BasicQuantBlock<uint8_t>;

struct Fit {
    Floats scale, minimum;
};

INLINE Floats safe_ratio(Floats a, Floats b) { return abs(b) > 1e-30f ? a / b : Floats{}; }
INLINE Floats nearest(Floats x, float low, float high) { return to_floats(round_to_ints(clamp(x, low, high))); }
INLINE Floats larger_magnitude(Floats a, Floats b) { return abs(b) > abs(a) ? b : a; }

// Stores a value as fp16, and returns it as it was rounded.
INLINE Floats put_half(MutableQuantBlock block, int offset, Floats value) {
    store_f16(block.field(offset, 2), clamp(value, -65504.f, 65504.f));
    return block.half(offset);
}

INLINE void put_bits(MutableQuantBlock block, int offset, Ints bits) {
    write(block.field(offset, 4), block.word(offset) | bits);
}

// Values that share a scale. Their levels range from `low` to `high`. If `low` is negative, the format has no minimum.
struct SubBlock {
    const Floats* values;
    const float* importance;
    int count;
    float low, high;

    INLINE Floats level(int i, Fit fit, Floats inverse) const {
        return nearest((values[i] - fit.minimum) * inverse, low, high);
    }

    Floats error(Fit fit) const {
        Floats inverse = safe_ratio(splat(1.f), fit.scale);
        Floats sum{};
        for (int i = 0; i < count; ++i) {
            Floats difference = level(i, fit, inverse) * fit.scale + fit.minimum - values[i];
            sum += difference * difference * importance[i];
        }
        return sum;
    }

    // Returns the weighted least-squares fit for the levels that `guess` gives. The minimum is never positive.
    Fit refit(Fit guess) const {
        Floats inverse = safe_ratio(splat(1.f), guess.scale);
        // These are importance-weighted sums, in which q stands for a level and x for a value. n sums the weights.
        Floats q{}, qq{}, x{}, qx{};
        float n = 0;
        for (int i = 0; i < count; ++i) {
            Floats chosen = level(i, guess, inverse);
            Floats weighted = chosen * importance[i];
            n += importance[i];
            q += weighted;
            qq += weighted * chosen;
            x += values[i] * importance[i];
            qx += weighted * values[i];
        }
        Floats minimum = low < 0 ? Floats{} : min(safe_ratio(qq * x - q * qx, n * qq - q * q), Floats{});
        return {safe_ratio(qx - minimum * q, qq), minimum};
    }

    // Tries scales around the one that just covers the values, and returns the fit with the least error.
    Fit best_fit() const {
        Floats smallest{};
        Floats largest = values[0];
        for (int i = 0; i < count; ++i) {
            smallest = min(smallest, values[i]);
            largest = max(largest, values[i]);
        }
        Fit best{};
        Floats best_error = splat(__builtin_inff());
        for (int step = -6; step <= 6; ++step) {
            float stretch = float(step) / 5;
            Fit guess = low < 0 ? Fit{larger_magnitude(smallest, largest) / (low + stretch), Floats{}}
                                : Fit{(largest - smallest) / (high + stretch), smallest};
            Fit fit = refit(refit(guess));
            Floats fit_error = error(fit);
            Ints better = fit_error < best_error;
            best = {better ? fit.scale : best.scale, better ? fit.minimum : best.minimum};
            best_error = min(best_error, fit_error);
        }
        return best;
    }

    // A super-block stores each sub-block's scale and minimum as integer multiples of `super_scales`. Returns the
    // multiples near `fit` that have the least error.
    Fit best_multiples(Fit fit, Fit super_scales, float low_multiple, float high_multiple) const {
        Fit best{};
        Floats best_error = splat(__builtin_inff());
        int minimum_radius = low < 0 ? 0 : 1;
        for (int i = -1; i <= 1; ++i) {
            for (int j = -minimum_radius; j <= minimum_radius; ++j) {
                Floats scale =
                    nearest(safe_ratio(fit.scale, super_scales.scale) + float(i), low_multiple, high_multiple);
                Floats minimum = nearest(safe_ratio(fit.minimum, super_scales.minimum) + float(j), 0, high_multiple);
                Floats fit_error = error({scale * super_scales.scale, minimum * super_scales.minimum});
                Ints better = fit_error < best_error;
                best = {better ? scale : best.scale, better ? minimum : best.minimum};
                best_error = min(best_error, fit_error);
            }
        }
        return best;
    }

    // Returns the codes of values 4 * word to 4 * word + 3, one byte each.
    INLINE Ints codes(int word, Fit fit) const {
        Floats inverse = safe_ratio(splat(1.f), fit.scale);
        Words bytes{};
        for (int i = 0; i < 4; ++i) bytes |= Words(round_to_ints(level(4 * word + i, fit, inverse) - low)) << 8 * i;
        return Ints(bytes);
    }
};

// Each overload writes the layout that its format's reader in formats.h expects.
inline void encode_quant_block(Q8_0, const Floats* values, const float* importance, MutableQuantBlock block) {
    Floats largest{};
    for (int i = 0; i < 32; ++i) largest = max(largest, abs(values[i]));
    Fit fit{put_half(block, 0, largest / 127.f), Floats{}};
    SubBlock whole{values, importance, 32, -128, 127};
    for (int word = 0; word < 8; ++word) put_bits(block, 2 + 4 * word, whole.codes(word, fit));
}

inline void encode_quant_block(Q5_0, const Floats* values, const float* importance, MutableQuantBlock block) {
    SubBlock whole{values, importance, 32, -16, 15};
    Fit fit{put_half(block, 0, whole.best_fit().scale), Floats{}};
    for (int word = 0; word < 8; ++word) {
        Ints codes = whole.codes(word, fit);
        put_bits(block, 2, byte_bits(codes, 4, 1, word));
        put_bits(block, 6 + word % 4 * 4, byte_bits(codes, 0, 4, word / 4 * 4));
    }
}

template <Format Id, int Bits>
void encode_quant_block(KQuant<Id, Bits>, const Floats* values, const float* importance, MutableQuantBlock block) {
    auto sub_at = [&](int sub) { return SubBlock{values + 32 * sub, importance + 32 * sub, 32, 0, (1 << Bits) - 1}; };
    Fit fits[8];
    Fit extreme{};
    for (int sub = 0; sub < 8; ++sub) {
        fits[sub] = sub_at(sub).best_fit();
        extreme = {max(extreme.scale, fits[sub].scale), min(extreme.minimum, fits[sub].minimum)};
    }
    Fit super_scales{put_half(block, 0, extreme.scale / 63.f), -put_half(block, 2, extreme.minimum / -63.f)};
    for (int sub = 0; sub < 8; ++sub) {
        Fit multiples = sub_at(sub).best_multiples(fits[sub], super_scales, 0, 63);
        for (int kind = 0; kind < 2; ++kind) {
            Ints six_bits = round_to_ints(kind == 0 ? multiples.scale : multiples.minimum) << sub % 4 * 8;
            put_bits(block, 4 + 4 * kind, sub < 4 ? six_bits : byte_bits(six_bits, 4, 2, 6));
            if (sub >= 4) put_bits(block, 12, byte_bits(six_bits, 0, 4, 4 * kind));
        }
        for (int word = 0; word < 8; ++word) {
            Ints codes = sub_at(sub).codes(
                word, {multiples.scale * super_scales.scale, multiples.minimum * super_scales.minimum});
            put_bits(block, (Bits == 4 ? 16 : 48) + sub / 2 * 32 + 4 * word, byte_bits(codes, 0, 4, sub % 2 * 4));
            if (Bits == 5) put_bits(block, 16 + 4 * word, byte_bits(codes, 4, 1, sub));
        }
    }
}

inline void encode_quant_block(Q6_K, const Floats* values, const float* importance, MutableQuantBlock block) {
    auto sub_at = [&](int sub) { return SubBlock{values + 16 * sub, importance + 16 * sub, 16, -32, 31}; };
    Fit fits[16];
    Floats extreme{};
    for (int sub = 0; sub < 16; ++sub) {
        fits[sub] = sub_at(sub).best_fit();
        extreme = larger_magnitude(extreme, fits[sub].scale);
    }
    Fit super_scales{put_half(block, 208, extreme / -128.f), Floats{}};
    for (int sub = 0; sub < 16; ++sub) {
        Floats multiple = sub_at(sub).best_multiples(fits[sub], super_scales, -128, 127).scale;
        store_i8(block.field(192 + sub, 1), round_to_ints(multiple));
        for (int word = 0; word < 4; ++word) {
            Ints codes = sub_at(sub).codes(word, {multiple * super_scales.scale, Floats{}});
            int half = sub / 8;
            int quarter = sub / 2 % 4;
            int offset = sub % 2 * 16 + 4 * word;
            put_bits(block, half * 64 + quarter % 2 * 32 + offset, byte_bits(codes, 0, 4, quarter / 2 * 4));
            put_bits(block, 128 + half * 32 + offset, byte_bits(codes, 4, 2, quarter * 2));
        }
    }
}

template <class F> void encode_strip(const Rows& weights, int strip, const float* importance, uint8_t* packed) {
    packed += strip * strip_bytes<F>(weights.width);
    __builtin_memset(packed, 0, strip_bytes<F>(weights.width));
    for (int row = 0; row < kStripRows; row += kLanes) {
        for (int column = 0; column < weights.width; column += F::kValues) {
            alignas(64) float transposed[F::kValues][kLanes];
            for (int lane = 0; lane < kLanes; ++lane) {
                const float* from = weights.data + size_t(strip * kStripRows + row + lane) * weights.stride + column;
                for (int i = 0; i < F::kValues; ++i) transposed[i][lane] = from[i];
            }
            Floats values[F::kValues];
            for (int i = 0; i < F::kValues; ++i) values[i] = load(transposed[i]);
            encode_quant_block(F{}, values, importance + column, {packed + strip_bytes<F>(column), row});
        }
    }
}

inline bool encode(ThreadPool& threads, const Rows& weights, const float* importance, Format format, uint8_t* packed) {
    bool encoded = false;
    with_format(format, [&]<class F>() {
        if constexpr (requires { encode_quant_block(F{}, nullptr, nullptr, MutableQuantBlock{}); }) {
            threads.run(weights.count / kStripRows, [&](int i) { encode_strip<F>(weights, i, importance, packed); });
            encoded = true;
        }
    });
    return encoded;
}

}  // namespace
}  // namespace stoker
