// The threads that the kernels run on, and their scratch memory.
#pragma once

#include <stddef.h>

namespace stoker {

// A work-stealing pool for parallel loops. Only one thread at a time may call its methods.
class ThreadPool {
public:
    // Starts `threads` - 1 workers, because the thread that calls `run` also runs tasks.
    explicit ThreadPool(int threads);
    ~ThreadPool();
    ThreadPool(const ThreadPool&) = delete;
    ThreadPool& operator=(const ThreadPool&) = delete;

    // Calls task(i) for every i below `count`, on any thread, and returns when all calls are done. A thread mostly gets
    // consecutive tasks, so it can prefetch across them.
    template <class Task> void run(int count, const Task& task) {
        run(count, [](const void* context, int index) { (*static_cast<const Task*>(context))(index); }, &task);
    }

    // Lets the workers sleep at once instead of spinning, which frees their cores. The next `run` wakes them.
    void pause();

    // Returns memory that is aligned to a cache line and valid until the next call for the same area.
    static constexpr int kScratchAreas = 4;
    void* scratch(size_t bytes, int area = 0);

private:
    void run(int count, void (*task)(const void*, int), const void* context);

    struct State;
    State* state_;
};

}  // namespace stoker
