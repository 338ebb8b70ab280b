// The threads that kernels run on, and their scratch memory.
#pragma once

#include <stddef.h>

namespace stoker {

class Workers {
public:
    // The calling thread counts as one of `threads`.
    explicit Workers(int threads);
    ~Workers();
    Workers(const Workers&) = delete;
    Workers& operator=(const Workers&) = delete;

    // Calls task(i) for every i below `count`, on any thread, and returns when all are done. A thread mostly gets
    // consecutive tasks, so it can prefetch across them.
    template <class Task> void run(int count, const Task& task) {
        run(count, [](const void* context, int index) { (*static_cast<const Task*>(context))(index); }, &task);
    }

    // No work is coming soon: stop spinning and leave the cores to other processes.
    void rest();

    // Aligned to a cache line, and valid until the next call.
    void* scratch(size_t bytes);

private:
    void run(int count, void (*task)(const void*, int), const void* context);

    struct State;
    State* state_;
};

}  // namespace stoker
