// Runs one kernel on arrays from standard input, so that a cross-compiled build can be tested under an emulator.
// `Emulated` in backends.py writes the arguments and arrays, and reads the result from standard output.
#include <cstdio>
#include <string>
#include <vector>

#include "cpu/kernels.h"

using namespace stoker;

template <class T> std::vector<T> next_array() {
    uint64_t bytes = 0;
    if (fread(&bytes, 8, 1, stdin) != 1) throw "input ended";
    std::vector<T> values(bytes / sizeof(T));
    if (fread(values.data(), 1, bytes, stdin) != bytes) throw "input ended";
    return values;
}

int padded(int width) { return (width + 31) / 32 * 32; }

struct Buffer {
    Buffer(int count, int width) : Buffer(std::vector<float>(size_t(count) * padded(width)), width) {}
    Buffer(std::vector<float> data, int width)
        : values(std::move(data)), rows{values.data(), int(values.size()) / padded(width), width, padded(width)} {}
    void print() const { fwrite(values.data(), sizeof(float), values.size(), stdout); }

    std::vector<float> values;
    Rows rows;
};

Format format_named(const std::string& name) {
    int format = 0;
    while (name != kFormats[format].name) ++format;
    return Format(format);
}

int main(int, char** arguments) {
    const Kernels& kernels = *supported_kernels()[0];
    if (arguments[1] != std::string(kernels.name)) throw "another instruction set was detected";
    std::string command = arguments[2];
    auto number = [&](int i) { return std::stoi(arguments[3 + i]); };
    ThreadPool threads(2);

    if (command == "matmul" || command == "dequantize") {
        auto packed = next_array<uint8_t>();
        Matrix matrix{packed.data(), format_named(arguments[5]), number(0), number(1)};
        if (command == "matmul") {
            Buffer input(next_array<float>(), matrix.columns);
            Buffer output(input.rows.count, matrix.rows);
            LinearOp op{matrix, nullptr, output.rows};
            kernels.linear(threads, input.rows, &op, 1, Epilogue::Store);
            output.print();
        } else {
            std::vector<int32_t> tokens;
            for (int row = 0; row < matrix.rows; ++row) tokens.push_back(row);
            Buffer output(matrix.rows, matrix.columns);
            kernels.embed(threads, matrix, tokens.data(), output.rows);
            output.print();
        }
    } else if (command == "gated_mlp") {
        int rows = number(0), columns = number(1);
        auto gate = next_array<uint8_t>();
        auto up = next_array<uint8_t>();
        Buffer input(next_array<float>(), columns);
        Buffer weight(next_array<float>(), columns);
        Buffer normed(input.rows.count, columns), output(input.rows.count, rows);
        kernels.rms_norm(threads, input.rows, weight.values.data(), columns, 1e-5f, normed.rows);
        LinearOp both[] = {{{gate.data(), Format::F32, rows, columns}, nullptr, output.rows},
                             {{up.data(), Format::F32, rows, columns}, nullptr, output.rows}};
        kernels.linear(threads, normed.rows, both, 2, Epilogue::SwiGlu);
        output.print();
    } else if (command == "encoder_mlp") {
        int rows = number(0), columns = number(1);
        auto up = next_array<uint8_t>();
        Buffer input(next_array<float>(), columns);
        Buffer normed(input.rows.count, columns), output(input.rows.count, rows);
        auto weight = next_array<float>();
        auto bias = next_array<float>();
        kernels.layer_norm(threads, input.rows, weight.data(), bias.data(), 1e-5f, normed.rows);
        LinearOp op{{up.data(), Format::F32, rows, columns}, nullptr, output.rows, Activation::ErfGelu};
        kernels.linear(threads, normed.rows, &op, 1, Epilogue::Store);
        output.print();
    } else {
        int heads = number(0), kv_heads = number(1), size = number(2), bits = number(3);
        Buffer q(next_array<float>(), heads * size);
        Buffer k(next_array<float>(), kv_heads * size);
        Buffer v(next_array<float>(), kv_heads * size);
        Buffer rope(next_array<float>(), size);
        Buffer output(q.rows.count, heads * size);
        auto block_table = next_array<int32_t>();
        auto chunks = next_array<int32_t>();
        auto last_key_pos = next_array<int32_t>();
        size_t block_bytes = 2 * kv_heads * kv_head_bytes(size, bits);
        std::vector<uint8_t> pool(block_table.size() * block_bytes, 0xff);
        int position = 0;
        for (int count : chunks) {
            auto part = [&](const Buffer& all) {
                return Rows{all.rows.data + position * all.rows.stride, count, all.rows.width, all.rows.stride};
            };
            Span span{0, count, position, block_table.data()};
            span.last_key_pos = last_key_pos.data() + position;
            KvLayer cache{pool.data(), block_bytes, kv_heads, size, bits};
            float scale = 1 / __builtin_sqrtf(float(size));
            kernels.attend(threads, {part(q), part(k), part(v), part(rope), part(output), cache, scale, &span, 1});
            position += count;
        }
        output.print();
    }
}
