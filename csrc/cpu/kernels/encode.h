// Quantizing float weights straight into strips. Each lane is one row, so the code reads as if for a single row.
// It uses no fused multiply-add, and so gives the same bytes on every instruction set.
#pragma once

#include "formats.h"

namespace stoker {
namespace {

using OutBlock = BlockAt<uint8_t>;

struct Fit {
    Floats scale, minimum;
};

INLINE Floats safe_ratio(Floats a, Floats b) { return magnitude(b) > 1e-30f ? a / b : Floats{}; }
INLINE Floats nearest(Floats x, float low, float high) { return to_floats(round_to_ints(clamp(x, low, high))); }
INLINE Floats farther(Floats a, Floats b) { return magnitude(b) > magnitude(a) ? b : a; }

INLINE Floats put_half(OutBlock block, int offset, Floats value) {
    store_f16(block.field(offset, 2), clamp(value, -65504.f, 65504.f));
    return block.half(offset);
}

INLINE void put_bits(OutBlock block, int offset, Ints bits) { write(block.field(offset, 4), block.word(offset) | bits); }

// The values of one run, and the levels `low` to `high` that they are rounded to.
struct Run {
    const Floats* values;
    const float* importance;
    int count;
    float low, high;

    INLINE Floats level(int i, Fit fit, Floats inverse) const {
        return nearest((values[i] - fit.minimum) * inverse, low, high);
    }

    Floats error(Fit fit) const {
        Floats inverse = safe_ratio(splat(1.f), fit.scale), sum{};
        for (int i = 0; i < count; ++i) {
            Floats miss = level(i, fit, inverse) * fit.scale + fit.minimum - values[i];
            sum += miss * miss * importance[i];
        }
        return sum;
    }

    // The weighted least-squares fit for the levels that `guess` picks. A minimum is never above zero.
    Fit refit(Fit guess) const {
        Floats inverse = safe_ratio(splat(1.f), guess.scale), q{}, qq{}, x{}, qx{};
        float n = 0;
        for (int i = 0; i < count; ++i) {
            Floats chosen = level(i, guess, inverse), weighted = chosen * importance[i];
            n += importance[i], q += weighted, qq += weighted * chosen;
            x += values[i] * importance[i], qx += weighted * values[i];
        }
        Floats minimum = low < 0 ? Floats{} : min(safe_ratio(qq * x - q * qx, n * qq - q * q), Floats{});
        return {safe_ratio(qx - minimum * q, qq), minimum};
    }

    // Tries grids a little finer and coarser than the one that just spans the values.
    Fit best_fit() const {
        Floats least{}, most = values[0];
        for (int i = 0; i < count; ++i) least = min(least, values[i]), most = max(most, values[i]);
        Fit best{};
        Floats best_error = splat(__builtin_inff());
        for (int step = -6; step <= 6; ++step) {
            float stretch = float(step) / 5;
            Fit guess = low < 0 ? Fit{farther(least, most) / (low + stretch), Floats{}}
                                : Fit{(most - least) / (high + stretch), least};
            Fit fit = refit(refit(guess));
            Floats fit_error = error(fit);
            Ints better = fit_error < best_error;
            best = {better ? fit.scale : best.scale, better ? fit.minimum : best.minimum};
            best_error = min(best_error, fit_error);
        }
        return best;
    }

    // The best whole multiples of the units near `fit`.
    Fit best_multiples(Fit fit, Fit units, float low_multiple, float high_multiple) const {
        Fit best{};
        Floats best_error = splat(__builtin_inff());
        int minimum_reach = low < 0 ? 0 : 1;
        for (int i = -1; i <= 1; ++i) {
            for (int j = -minimum_reach; j <= minimum_reach; ++j) {
                Floats scale = nearest(safe_ratio(fit.scale, units.scale) + float(i), low_multiple, high_multiple);
                Floats minimum = nearest(safe_ratio(fit.minimum, units.minimum) + float(j), 0, high_multiple);
                Floats fit_error = error({scale * units.scale, minimum * units.minimum});
                Ints better = fit_error < best_error;
                best = {better ? scale : best.scale, better ? minimum : best.minimum};
                best_error = min(best_error, fit_error);
            }
        }
        return best;
    }

    // Four values' codes, one byte each.
    INLINE Ints codes(int word, Fit fit) const {
        Floats inverse = safe_ratio(splat(1.f), fit.scale);
        Words bytes{};
        for (int i = 0; i < 4; ++i) bytes |= Words(round_to_ints(level(4 * word + i, fit, inverse) - low)) << 8 * i;
        return Ints(bytes);
    }
};

inline void encode_block(Q8_0, const Floats* values, const float* importance, OutBlock block) {
    Floats largest{};
    for (int i = 0; i < 32; ++i) largest = max(largest, magnitude(values[i]));
    Fit fit{put_half(block, 0, largest / 127.f), Floats{}};
    Run run{values, importance, 32, -128, 127};
    for (int word = 0; word < 8; ++word) put_bits(block, 2 + 4 * word, run.codes(word, fit));
}

inline void encode_block(Q5_0, const Floats* values, const float* importance, OutBlock block) {
    Run run{values, importance, 32, -16, 15};
    Fit fit{put_half(block, 0, run.best_fit().scale), Floats{}};
    for (int word = 0; word < 8; ++word) {
        Ints codes = run.codes(word, fit);
        put_bits(block, 2, byte_bits(codes, 4, 1, word));
        put_bits(block, 6 + word % 4 * 4, byte_bits(codes, 0, 4, word / 4 * 4));
    }
}

template <Format Id, int Bits>
void encode_block(SuperBlock<Id, Bits>, const Floats* values, const float* importance, OutBlock block) {
    auto run_at = [&](int run) { return Run{values + 32 * run, importance + 32 * run, 32, 0, (1 << Bits) - 1}; };
    Fit fits[8], extreme{};
    for (int run = 0; run < 8; ++run) {
        fits[run] = run_at(run).best_fit();
        extreme = {max(extreme.scale, fits[run].scale), min(extreme.minimum, fits[run].minimum)};
    }
    Fit units{put_half(block, 0, extreme.scale / 63.f), -put_half(block, 2, extreme.minimum / -63.f)};
    for (int run = 0; run < 8; ++run) {
        Fit multiples = run_at(run).best_multiples(fits[run], units, 0, 63);
        for (int kind = 0; kind < 2; ++kind) {
            Ints six_bits = round_to_ints(kind == 0 ? multiples.scale : multiples.minimum) << run % 4 * 8;
            put_bits(block, 4 + 4 * kind, run < 4 ? six_bits : byte_bits(six_bits, 4, 2, 6));
            if (run >= 4) put_bits(block, 12, byte_bits(six_bits, 0, 4, 4 * kind));
        }
        for (int word = 0; word < 8; ++word) {
            Ints codes = run_at(run).codes(word, {multiples.scale * units.scale, multiples.minimum * units.minimum});
            put_bits(block, (Bits == 4 ? 16 : 48) + run / 2 * 32 + 4 * word, byte_bits(codes, 0, 4, run % 2 * 4));
            if (Bits == 5) put_bits(block, 16 + 4 * word, byte_bits(codes, 4, 1, run));
        }
    }
}

inline void encode_block(Q6_K, const Floats* values, const float* importance, OutBlock block) {
    auto run_at = [&](int run) { return Run{values + 16 * run, importance + 16 * run, 16, -32, 31}; };
    Fit fits[16];
    Floats extreme{};
    for (int run = 0; run < 16; ++run) extreme = farther(extreme, (fits[run] = run_at(run).best_fit()).scale);
    Fit units{put_half(block, 208, extreme / -128.f), Floats{}};
    for (int run = 0; run < 16; ++run) {
        Floats multiple = run_at(run).best_multiples(fits[run], units, -128, 127).scale;
        store_i8(block.field(192 + run, 1), round_to_ints(multiple));
        for (int word = 0; word < 4; ++word) {
            Ints codes = run_at(run).codes(word, {multiple * units.scale, Floats{}});
            int half = run / 8, quarter = run / 2 % 4, offset = run % 2 * 16 + 4 * word;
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
            encode_block(F{}, values, importance + column, {packed + strip_bytes<F>(column), row});
        }
    }
}

inline bool encode(Workers& workers, const Rows& weights, const float* importance, Format format, uint8_t* packed) {
    bool encoded = false;
    with_format(format, [&]<class F>() {
        if constexpr (requires { encode_block(F{}, nullptr, nullptr, OutBlock{}); }) {
            workers.run(weights.count / kStripRows, [&](int i) { encode_strip<F>(weights, i, importance, packed); });
            encoded = true;
        }
    });
    return encoded;
}

}  // namespace
}  // namespace stoker
