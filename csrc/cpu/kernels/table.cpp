// Defines the kernel table of one instruction set. This file is compiled once for each value of STOKER_ISA.
#include "attention.h"
#include "delta_net.h"
#include "embed.h"
#include "encode.h"
#include "matmul.h"
#include "rowwise.h"

#define TABLE_NAMED(isa)                                                                                     \
    extern const Kernels kernels_##isa = {#isa, kTileTokens, embed, rms_norm, layer_norm, pointwise, linear, \
                                          grouped_linear, attend, delta_net, encode}
#define TABLE(isa) TABLE_NAMED(isa)

namespace stoker {
TABLE(STOKER_ISA);
}
