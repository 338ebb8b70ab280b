// Finds out at run time which of the compiled instruction sets this processor supports.
#include <vector>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace stoker {

extern const Kernels kernels_avx512, kernels_avxvnni, kernels_avx2, kernels_i8mm, kernels_neon, kernels_plain;

static std::vector<const Kernels*> detect() {
    std::vector<const Kernels*> found;
#if defined(STOKER_ONLY_KERNELS)
    found.push_back(&STOKER_ONLY_KERNELS);
#else
#if defined(__x86_64__)
    // Older compilers cannot test for F16C, which every processor with AVX2 has, or for AVX-VNNI.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        bool avx512 = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
        if (avx512) found.push_back(&kernels_avx512);
#if defined(STOKER_AVXVNNI_TWIN)
        if (avx512) found.push_back(&kernels_avxvnni);
#else
        unsigned eax, ebx, ecx, edx;
        if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1) found.push_back(&kernels_avxvnni);
#endif
        found.push_back(&kernels_avx2);
    }
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
        constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
        if (getauxval(AT_HWCAP2) & kI8mm) found.push_back(&kernels_i8mm);
        found.push_back(&kernels_neon);
    }
#elif defined(__aarch64__) && defined(__APPLE__)
    int i8mm = 0;
    size_t size = sizeof i8mm;
    sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0);  // An older system leaves it at 0.
    if (i8mm) found.push_back(&kernels_i8mm);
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
