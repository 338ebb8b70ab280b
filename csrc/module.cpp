// The Python bindings. src/stoker/_kernels.pyi documents them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <stdexcept>

#include "graph/program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace stoker {
namespace {

template <class T, int Dimensions> using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using FloatVector = Array<const float, 1>;

std::vector<float> copy_of(const FloatVector& array) { return {array.data(), array.data() + array.size()}; }

const Kernels& kernels_named(const std::string& name) {
    for (auto kernels = supported_kernels(); *kernels; ++kernels) {
        if (name == (*kernels)->name) return **kernels;
    }
    throw std::invalid_argument("this processor cannot run " + name);
}

Format format_named(const std::string& name) {
    for (size_t i = 0; i < std::size(kFormats); ++i) {
        if (name == kFormats[i].name) return Format(i);
    }
    throw std::invalid_argument("unknown weight format " + name);
}

void check_packed_size(Format format, int64_t rows, int64_t columns, size_t size) {
    FormatInfo info = kFormats[int(format)];
    int64_t padded_rows = (rows + kStripRows - 1) / kStripRows * kStripRows;
    if (rows < 1 || columns < 1 || columns % info.values != 0 ||
        size != size_t(padded_rows * (columns / info.values) * info.bytes)) {
        throw std::invalid_argument("packed weights do not match their shape");
    }
}

struct Device {
    Device(const std::string& isa, int thread_count) : kernels(kernels_named(isa)), threads(thread_count) {}

    void encode(Array<const float, 2> weights, FloatVector importance, const std::string& name,
                Array<uint8_t, 1> packed) {
        Format format = format_named(name);
        int rows = int(weights.shape(0));
        int columns = int(weights.shape(1));
        check_packed_size(format, rows, columns, packed.size());
        if (rows % kStripRows != 0 || importance.size() != size_t(columns)) {
            throw std::invalid_argument("encoding needs whole strips, and one importance per column");
        }
        nb::gil_scoped_release unlocked;
        Rows input{const_cast<float*>(weights.data()), rows, columns, columns};
        if (!kernels.encode(threads, input, importance.data(), format, packed.data())) {
            throw std::invalid_argument("no encoder for " + name);
        }
        threads.pause();
    }

    const Kernels& kernels;
    ThreadPool threads;
};

struct Weights {
    Weights(Array<const uint8_t, 1> packed, const std::string& name, int rows, int columns,
            std::optional<FloatVector> bias)
        : memory(packed), linear{{packed.data(), format_named(name), rows, columns}, {}} {
        check_packed_size(linear.weights.format, rows, columns, packed.size());
        if (bias) linear.bias = copy_of(*bias);
    }

    Array<const uint8_t, 1> memory;
    LinearWeights linear;
};

// A Program that holds references to the NumPy arrays of its weights, so that they outlive it.
struct OwningProgram : Program {
    explicit OwningProgram(Device& device) : Program(device.kernels, device.threads) {}

    const LinearWeights& keep(const Weights& weights) {
        memory.push_back(weights.memory);
        return weights.linear;
    }

    std::vector<Array<const uint8_t, 1>> memory;
};

Activation activation_named(const std::string& name) {
    constexpr const char* kNames[] = {"identity", "silu", "gelu", "sigmoid", "tanh", "erf_gelu", "relu"};
    for (size_t i = 0; i < std::size(kNames); ++i) {
        if (name == kNames[i]) return Activation(i);
    }
    throw std::invalid_argument("unknown activation " + name);
}

using Operand = std::optional<int>;
using SequenceTuple = std::tuple<int, int, Array<const int32_t, 1>, std::optional<Array<uint8_t, 1>>, int, int>;
using InputEmbedsTuple = std::tuple<int, Array<const float, 2>, bool>;

// Returns a NumPy view of the rows, which keeps the program alive.
auto view_of(OwningProgram& program, Rows rows) {
    static float unused;  // Empty rows may have no memory, and the view needs an address.
    return nb::ndarray<nb::numpy, float, nb::ndim<2>>(rows.data ? rows.data : &unused,
                                                      {size_t(rows.count), size_t(rows.width)}, nb::find(&program),
                                                      {rows.stride, 1});
}

auto run(OwningProgram& program, int result, const std::vector<int32_t>& tokens,
         const std::vector<SequenceTuple>& sequences, const std::vector<int32_t>& selected, Array<uint8_t, 2> pool,
         const std::vector<InputEmbedsTuple>& input_embeds) {
    Step step{tokens, {}, selected, {pool.data(), pool.shape(0), pool.shape(1)}, {}};
    for (const auto& [first_row, rows, bidirectional] : input_embeds) {
        require(rows.shape(0) <= tokens.size(), "input embeddings are outside the step");
        step.input_embeds.push_back({first_row, int(rows.shape(0)), int(rows.shape(1)), rows.data(), bidirectional});
    }
    for (const auto& [count, position, block_table, slot, committed_len, commit_to] : sequences) {
        auto memory = slot ? std::span(slot->data(), slot->size()) : std::span<uint8_t>();
        std::span<const int32_t> blocks(block_table.data(), block_table.size());
        step.sequences.push_back({count, position, blocks, memory, committed_len, commit_to});
    }
    Rows rows;
    {
        nb::gil_scoped_release unlocked;
        rows = program.run(step, result);
    }
    return view_of(program, rows);
}

}  // namespace
}  // namespace stoker

NB_MODULE(_kernels, module) {
    using namespace stoker;
    module.attr("STRIP_ROWS") = kStripRows;
    module.attr("BLOCK_TOKENS") = kKvBlockTokens;
    module.attr("MAX_DRAFT_TOKENS") = kMaxDraftTokens;
    module.attr("MAX_WINDOWED_SPAN") = kMaxWindowedSpan;

    module.def("supported_isas", [] {
        std::vector<std::string> names;
        for (auto kernels = supported_kernels(); *kernels; ++kernels) names.push_back((*kernels)->name);
        return names;
    });

    nb::class_<Device>(module, "Device")
        .def(nb::init<const std::string&, int>(), "isa"_a, "threads"_a)
        .def("encode", &Device::encode, "weights"_a, "importance"_a, "format"_a, "packed"_a.noconvert());

    nb::class_<Weights>(module, "Weights")
        .def(nb::init<Array<const uint8_t, 1>, const std::string&, int, int, std::optional<FloatVector>>(),
             "packed"_a.noconvert(), "format"_a, "rows"_a, "columns"_a, "bias"_a = nb::none());

    using P = OwningProgram;
    nb::class_<P>(module, "Program")
        .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
        .def("embed", [](P& p, const Weights& table) { return p.embed(p.keep(table).weights); })
        .def("zeros", &P::zeros)
        .def("input_embeds", &P::input_embeds)
        .def("rope_table", [](P& p, FloatVector frequencies, float magnitude) {
            return p.rope_table(copy_of(frequencies), magnitude);
        })
        .def("rms_norm", [](P& p, int input, FloatVector weight, float epsilon) {
            return p.rms_norm(input, copy_of(weight), epsilon);
        })
        .def("layer_norm", [](P& p, int input, FloatVector weight, FloatVector bias, float epsilon) {
            return p.layer_norm(input, copy_of(weight), copy_of(bias), epsilon);
        })
        .def("linear", [](P& p, int input, const std::vector<Weights>& matrices, const std::string& activation) {
            std::vector<LinearWeights> linears;
            for (const Weights& weights : matrices) linears.push_back(p.keep(weights));
            return p.linear(input, std::move(linears), activation_named(activation));
        }, "x"_a, "matrices"_a, "activation"_a = "identity")
        .def("gated", [](P& p, int input, const Weights& gate, const Weights& up, const std::string& activation) {
            return p.gated(input, p.keep(gate), p.keep(up), activation_named(activation));
        })
        .def("pointwise", [](P& p, int input, float pre_scale, const std::string& activation, float post_scale,
                             Operand times, Operand plus) {
            return p.pointwise(input, pre_scale, activation_named(activation), post_scale, times.value_or(kNoBuffer),
                               plus.value_or(kNoBuffer));
        }, "x"_a, "pre_scale"_a = 1, "activation"_a = "identity", "post_scale"_a = 1, "times"_a = nb::none(),
           "plus"_a = nb::none())
        .def("concat", [](P& p, const std::vector<std::tuple<int, int, int>>& parts) {
            std::vector<ColumnRange> columns;
            for (auto [buffer, first, count] : parts) columns.push_back({buffer, first, count});
            return p.concat(std::move(columns));
        })
        .def("moe", [](P& p, int input, int scores, const std::vector<std::tuple<Weights, Weights, Weights>>& matrices,
                       FloatVector scales, int top_k, bool normalize, const std::string& activation) {
            Experts experts{{}, {}, {}, copy_of(scales), top_k, normalize, activation_named(activation)};
            for (const auto& [gate, up, down] : matrices) {
                require(gate.linear.bias.size() + up.linear.bias.size() + down.linear.bias.size() == 0,
                        "experts with biases are not supported");
                experts.gates.push_back(p.keep(gate).weights);
                experts.ups.push_back(p.keep(up).weights);
                experts.downs.push_back(p.keep(down).weights);
            }
            return p.moe(input, scores, std::move(experts));
        }, "x"_a, "scores"_a, "experts"_a, "scales"_a, "top_k"_a, "normalize"_a, "activation"_a)
        .def("add_linear", [](P& p, int residual, int input, const Weights& weights) {
            return p.add_linear(residual, input, p.keep(weights));
        })
        .def("kv_cache", &P::kv_cache, "heads"_a, "head_size"_a, "bits"_a, "window"_a = 0)
        .def("attend", [](P& p, int cache, Operand q, Operand k, Operand v, Operand rope, float scale, int first) {
            return p.attend(cache, q.value_or(kNoBuffer), k.value_or(kNoBuffer), v.value_or(kNoBuffer),
                            rope.value_or(kNoBuffer), scale, first);
        }, "cache"_a, "q"_a.none(), "k"_a.none(), "v"_a.none(), "rope"_a.none(), "scale"_a, "first_position"_a = 0)
        .def("delta_net", [](P& p, int mixed_qkv, int decays, int beta, int key_size, int value_size,
                             FloatVector convolution, FloatVector rates, FloatVector biases,
                             std::vector<int32_t> key_head_of) {
            DeltaNetWeights weights{key_size, value_size, copy_of(convolution), copy_of(rates), copy_of(biases),
                                    std::move(key_head_of)};
            return p.delta_net(mixed_qkv, decays, beta, std::move(weights));
        }, "mixed_qkv"_a, "decays"_a, "beta"_a, "key_size"_a, "value_size"_a, "convolution"_a, "decay_rates"_a,
           "decay_biases"_a, "key_head_of"_a)
        .def("row_log", &P::row_log)
        .def("previous_rows", [](P& p, int log, Operand input) {
            return p.previous_rows(log, input.value_or(kNoBuffer));
        }, "log"_a, "x"_a.none())
        .def("log_rows", &P::log_rows)
        .def("begin_section", &P::begin_section)
        .def("gather_rows", &P::gather_rows)
        .def_prop_ro("block_bytes", &P::block_bytes)
        .def_prop_ro("slot_bytes", &P::slot_bytes)
        .def("retain", &P::retain)
        .def("retained", [](P& p, int buffer) { return view_of(p, p.retained(buffer)); })
        .def("run", run, "result"_a, "tokens"_a, "sequences"_a, "selected"_a, "pool"_a.noconvert(),
             "input_embeds"_a = nb::tuple());
}
