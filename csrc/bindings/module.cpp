// The Python module.
#include "bindings.h"

using namespace nb::literals;

namespace stoker {

Format format_named(const std::string& name) {
    for (size_t i = 0; i < std::size(kFormats); ++i) {
        if (name == kFormats[i].name) return Format(i);
    }
    throw std::invalid_argument("unknown weight format " + name);
}

size_t packed_size(Format format, int64_t rows, int64_t columns) {
    FormatInfo info = kFormats[int(format)];
    require(rows > 0 && columns > 0 && columns % info.values == 0, "a matrix's shape does not match its format");
    return size_t(padded(int(rows))) * (columns / info.values) * info.bytes;
}

namespace {

const Kernels& kernels_named(const std::string& name) {
    for (auto kernels = supported_kernels(); *kernels; ++kernels) {
        if (name == (*kernels)->name) return **kernels;
    }
    throw std::invalid_argument("this processor cannot run " + name);
}

void encode(Device& device, Array<const float, 2> weights, Array<const float, 1> importance, const std::string& name,
            Array<uint8_t, 1> packed) {
    Format format = format_named(name);
    int rows = int(weights.shape(0));
    int columns = int(weights.shape(1));
    require(packed.size() == packed_size(format, rows, columns), "packed weights do not match their shape");
    require(rows % kStripRows == 0 && importance.size() == size_t(columns),
            "encoding needs whole strips, and one importance per column");
    nb::gil_scoped_release unlocked;
    Rows input{const_cast<float*>(weights.data()), rows, columns, columns};
    if (!device.kernels.encode(device.threads, input, importance.data(), format, packed.data())) {
        throw std::invalid_argument("no encoder for " + name);
    }
    device.threads.pause();
}

using SequenceTuple = std::tuple<int, int, Array<const int32_t, 1>, std::optional<Array<uint8_t, 1>>, int, int>;
using InputEmbedsTuple = std::tuple<int, Array<const float, 2>, bool>;

void run(Program& program, size_t section, Array<uint8_t, 2> pool, const std::vector<int32_t>& tokens,
         const std::vector<SequenceTuple>& sequences, const std::vector<int32_t>& selected,
         const std::vector<InputEmbedsTuple>& input_embeds, std::optional<Array<const int32_t, 2>> positions) {
    StepInput input{tokens, selected, {}, {}, {}, pool.data(), pool.shape(0), pool.shape(1)};
    for (const auto& [count, position, block_table, slot, committed_len, commit_to] : sequences) {
        auto memory = slot ? std::span(slot->data(), slot->size()) : std::span<uint8_t>();
        std::span<const int32_t> blocks(block_table.data(), block_table.size());
        input.sequences.push_back({count, position, blocks, memory, committed_len, commit_to});
    }
    for (const auto& [first_row, rows, bidirectional] : input_embeds) {
        require(rows.shape(0) <= tokens.size(), "input embeddings are outside the step");
        input.input_embeds.push_back({first_row, int(rows.shape(0)), int(rows.shape(1)), rows.data(), bidirectional});
    }
    if (positions) {
        require(positions->shape(0) == tokens.size(), "the positions need one row for each token");
        input.positions = {positions->data(), positions->size()};
    }
    nb::gil_scoped_release unlocked;
    program.run(section, input);
}

// Returns a NumPy view of a buffer, which keeps the program alive.
auto view_of(Program& program, size_t buffer) {
    static float unused;  // Empty rows may have no memory, and the view needs an address.
    Rows rows = program.buffers.at(buffer).rows;
    return nb::ndarray<nb::numpy, float, nb::ndim<2>>(rows.data ? rows.data : &unused,
                                                      {size_t(rows.count), size_t(rows.width)}, nb::find(&program),
                                                      {rows.stride, 1});
}

}  // namespace
}  // namespace stoker

NB_MODULE(_kernels, module) {
    using namespace stoker;
    module.attr("STRIP_ROWS") = kStripRows;
    module.attr("BLOCK_TOKENS") = kKvBlockTokens;
    module.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
    module.attr("MAX_DRAFT_TOKENS") = kMaxDraftTokens;
    module.attr("MAX_WINDOWED_SPAN") = kMaxWindowedSpan;
    module.attr("LOGGED_TOKENS") = kLoggedTokens;

    module.def("supported_isas", [] {
        std::vector<std::string> names;
        for (auto kernels = supported_kernels(); *kernels; ++kernels) names.push_back((*kernels)->name);
        return names;
    });

    nb::class_<Device>(module, "Device")
        .def("__init__", [](Device* self, const std::string& isa, int threads) {
            new (self) Device{kernels_named(isa), ThreadPool(threads)};
        }, "isa"_a, "threads"_a)
        .def("encode", encode, "weights"_a, "importance"_a, "format"_a, "packed"_a.noconvert())
        .def("sample", stoker::sample, "requests"_a)
        .def("compile", [](Device& device, nb::handle graph, Array<const uint8_t, 1> weights,
                           const std::vector<size_t>& allocations) {
            auto program = std::make_unique<Program>(device.kernels, device.threads);
            compile(*program, graph, weights, allocations);
            return program.release();
        }, "graph"_a, "weights"_a.noconvert(), "allocations"_a, nb::rv_policy::take_ownership, nb::keep_alive<0, 1>());

    nb::class_<Program>(module, "CompiledGraph")
        .def("run", run, "section"_a, "pool"_a.noconvert(), "tokens"_a, "sequences"_a, "selected"_a, "input_embeds"_a,
             "positions"_a.none())
        .def("read", view_of);
}
