// The functions of NVIDIA's driver that Stoker calls, for one emulated GPU. A module is the path of a shared library.
//
// Tests describe the GPU, and make it fail, with these environment variables:
//
//   EMULATOR_MEMORY, EMULATOR_CAPABILITY, EMULATOR_VERSION   Its bytes, and the versions of the GPU and the driver.
//   EMULATOR_LOST_WHILE   A path. A process that finds a file there has lost the GPU for good.
//   EMULATOR_WRONG_BITS   If it is not 0, one bit of each large download is wrong.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "scheduler.h"

namespace {

enum Status {
    kSuccess = 0,
    kInvalidValue = 1,
    kOutOfMemory = 2,
    kNotFound = 500,
    kLaunchFailed = 719,
    kCapturing = 900
};

struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    void *stream, *attributes;
    unsigned attribute_count;
};

struct Launch {
    LaunchConfig config;
    std::shared_ptr<emulator::Call> call;

    void run() const { emulator::run_kernel(*call, config.grid, config.block[0], config.shared_bytes); }
};

using Graph = std::vector<Launch>;
using Bind = emulator::Call* (*)(void**);

constexpr size_t kMaxHeapBytes = 1 << 30;  // More is mapped, so that the GPU can be larger than main memory.

std::map<void*, size_t> allocations;
Graph* captured;
bool lost;

size_t setting(const char* name, size_t otherwise) { return getenv(name) ? atoll(getenv(name)) : otherwise; }
size_t total_memory() { return setting("EMULATOR_MEMORY", size_t(4) << 30); }

size_t free_memory() {
    size_t used = 0;
    for (auto [address, size] : allocations) used += size;
    return used < total_memory() ? total_memory() - used : 0;
}

// Work runs at once, so a stream has only its status.
Status stream_status() {
    const char* path = getenv("EMULATOR_LOST_WHILE");
    lost |= path && access(path, F_OK) == 0;
    return lost ? kLaunchFailed : captured ? kCapturing : kSuccess;
}

Status copy(void* to, const void* from, size_t size) {
    memcpy(to, from, size);
    return stream_status();
}

template <class T, class Value> Status give(T* result, Value value) {
    *result = T(value);
    return kSuccess;
}

Status find(void** result, void* module, const std::string& name) {
    return (*result = dlsym(module, name.c_str())) ? kSuccess : kNotFound;
}

}  // namespace

extern "C" {

Status cuInit() { return kSuccess; }
Status cuDriverGetVersion(int* version) { return give(version, setting("EMULATOR_VERSION", 13000)); }
Status cuGetErrorString(int status, const char** text) {
    return give(text, status == kOutOfMemory ? "out of memory" : "unspecified launch failure");
}

Status cuDeviceGetCount(int* count) { return give(count, 1); }
Status cuDeviceGet(int* device) { return give(device, 0); }
Status cuDeviceGetName(char* name, int size) { return strncpy(name, "Emulated GPU", size), kSuccess; }
Status cuDeviceGetAttribute(int* value, int attribute) {
    size_t capability = setting("EMULATOR_CAPABILITY", 90);
    switch (attribute) {
        case 16: return give(value, 1);  // multiprocessors
        case 75: return give(value, capability / 10);
        case 76: return give(value, capability % 10);
        case 81: return give(value, 0);  // their shared memory: padding a launch's would hide overruns from ASan
        default: return kInvalidValue;
    }
}
Status cuDevicePrimaryCtxRetain(size_t* context) { return give(context, 1); }
Status cuCtxSetCurrent() { return kSuccess; }
Status cuStreamCreate(size_t* stream) { return give(stream, 1); }
Status cuStreamSynchronize() { return stream_status(); }

Status cuMemGetInfo_v2(size_t* free, size_t* total) { return give(free, free_memory()), give(total, total_memory()); }
Status cuMemAlloc_v2(void** address, size_t size) {
    if (size > free_memory()) return kOutOfMemory;
    if (size > kMaxHeapBytes) {
        *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (*address == MAP_FAILED) return kOutOfMemory;
    } else if (posix_memalign(address, 256, size)) {
        return kOutOfMemory;
    }
    allocations[*address] = size;
    memset(*address, 0xff, std::min<size_t>(size, 16 << 20));  // These bytes read as NaN.
    return kSuccess;
}
Status cuMemFree_v2(void* address) {
    size_t size = allocations.extract(address).mapped();
    if (size > kMaxHeapBytes) munmap(address, size);
    else free(address);
    return kSuccess;
}
Status cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t size) { return copy(to, from, size); }
Status cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t size) { return copy(to, from, size); }
Status cuMemcpyDtoHAsync_v2(char* to, const void* from, size_t size) {
    Status status = copy(to, from, size);
    if (size > 1024 && setting("EMULATOR_WRONG_BITS", 0)) to[1024] ^= 1;
    return status;
}
Status cuMemsetD8Async(void* to, unsigned char value, size_t size) { return memset(to, value, size), stream_status(); }

Status cuModuleLoadData(void** module, const char* path) {
    return (*module = dlopen(path, RTLD_NOW)) ? kSuccess : kNotFound;
}
Status cuModuleGetFunction(void** kernel, void* module, const char* name) {
    return find(kernel, module, std::string(name) + "_bind");
}
Status cuModuleGetGlobal_v2(void** address, size_t*, void* module, const char* name) {
    return find(address, module, name);
}
Status cuFuncSetAttribute() { return kSuccess; }

Status cuLaunchKernelEx(const LaunchConfig* config, Bind bind, void** arguments) {
    auto [x, y, z] = config->grid;
    if (x == 0 || y == 0 || z == 0 || y > 65535 || z > 65535 || config->block[0] > 1024) return kInvalidValue;
    Launch launch = {*config, std::shared_ptr<emulator::Call>(bind(arguments))};
    captured ? captured->push_back(launch) : launch.run();
    return kSuccess;
}

Status cuStreamBeginCapture_v2() { return give(&captured, new Graph); }
Status cuStreamEndCapture(void*, Graph** graph) { return give(graph, captured), give(&captured, nullptr); }
Status cuGraphInstantiateWithFlags(Graph** executable, Graph* graph) { return give(executable, new Graph(*graph)); }
Status cuGraphDestroy(Graph* graph) { return delete graph, kSuccess; }
Status cuGraphExecDestroy(Graph* graph) { return delete graph, kSuccess; }
Status cuGraphLaunch(Graph* graph) {
    for (const Launch& launch : *graph) launch.run();
    return kSuccess;
}

}  // extern "C"
