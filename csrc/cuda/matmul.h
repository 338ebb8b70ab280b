// The arguments of the matmul.
#pragma once

#include "step.h"

namespace stoker {

// A weight matrix, packed in strips as for the CPU. Without rows, it is left to the kernel of another format.
struct Matrix {
    const uint8_t* data;
    const float* bias;  // may be null
    int rows, columns;
};

// Consecutive rows that go to one expert, and that one thread block multiplies. The first is a multiple of 4.
struct ExpertGroup {
    int expert, first_row, count;
};

enum class Epilogue {
    Store,     // output = activation(product)
    Add,       // output += product
    Multiply,  // output *= gated_factor(product)
};

constexpr int kMaxProducts = 4;

struct Matmul {
    Rows x;
    QuantizedRows quantized_x, quantized_output;
    const Matrix* matrices;     // one for each output, or one for each expert
    const ExpertGroup* groups;  // null without experts
    float* outputs[kMaxProducts];
    Epilogue epilogue;
    Activation activation;
};

}  // namespace stoker
