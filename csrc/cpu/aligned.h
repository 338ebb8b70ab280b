#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

namespace stoker {

// Memory aligned to a cache line that only grows. Growing loses the contents and gives zeros.
class AlignedMemory {
public:
    void* reserve(size_t bytes) {
        if (bytes > size_) {
            size_ = 0;
            memory_.reset();
            bytes = (bytes + 63) / 64 * 64;
            memory_.reset(std::aligned_alloc(64, bytes));
            if (!memory_) throw std::bad_alloc();
            std::memset(memory_.get(), 0, size_ = bytes);
        }
        return memory_.get();
    }

private:
    struct Free {
        void operator()(void* memory) const { std::free(memory); }
    };
    std::unique_ptr<void, Free> memory_;
    size_t size_ = 0;
};

}  // namespace stoker
