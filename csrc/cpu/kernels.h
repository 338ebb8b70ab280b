// The table of kernels that each instruction set has. All tables give the same bits, whatever else is in the batch and
// however many threads run.
#pragma once

#include "operations.h"
#include "sampling_kernels.h"

namespace stoker {

struct Kernels {
    const char* name;
    void (*run)(const Step&, Operation);
    // Quantizes whole strips of weights, minimizing the squared error weighted by each column's `importance`.
    // Returns false if the format has no encoder.
    bool (*encode)(ThreadPool&, const Rows& weights, const float* importance, Format, uint8_t* packed);
    SamplingKernels sampling;
};

// Returns the kernel tables that this processor can run, fastest first, followed by a null pointer.
const Kernels* const* supported_kernels();

}  // namespace stoker
