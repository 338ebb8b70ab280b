// Defines the kernel table of one instruction set. This file is compiled once for each value of STOKER_ISA.
#include "../kernels.h"
#include "attention.h"
#include "copy.h"
#include "embed.h"
#include "encode.h"
#include "experts.h"
#include "matmul.h"
#include "recurrent.h"
#include "rope.h"
#include "rowwise.h"
#include "sampling.h"

namespace stoker {

static void run_operation(const Step& step, Operation operation) {
#define X(name) \
    case Opcode::name: return run(step, *static_cast<const name*>(operation.arguments));
    switch (operation.code) { STOKER_OPERATIONS(X) }
#undef X
}

#define TABLE_NAMED(isa) extern const Kernels kernels_##isa = {#isa, run_operation, encode, kSamplingKernels}
#define TABLE(isa) TABLE_NAMED(isa)
TABLE(STOKER_ISA);

}  // namespace stoker
