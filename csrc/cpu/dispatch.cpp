// Finds out at run time which of the compiled instruction sets this processor supports.
#include <vector>

#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace stoker {

extern const Kernels kernels_avx512, kernels_avx2, kernels_neon, kernels_plain;

static std::vector<const Kernels*> detect() {
    std::vector<const Kernels*> found;
#if defined(STOKER_ONLY_KERNELS)
    found.push_back(&STOKER_ONLY_KERNELS);
#else
#if defined(__x86_64__)
    // Older compilers cannot test for F16C, but every processor with AVX2 has it.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
            found.push_back(&kernels_avx512);
        }
        found.push_back(&kernels_avx2);
    }
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&kernels_neon);
#elif defined(__aarch64__) && defined(__APPLE__)
    found.push_back(&kernels_neon);
#endif
    found.push_back(&kernels_plain);
#endif
    found.push_back(nullptr);
    return found;
}

const Kernels* const* supported_kernels() {
    static const std::vector<const Kernels*> found = detect();
    return found.data();
}

}  // namespace stoker
