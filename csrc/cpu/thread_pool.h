// The threads that the kernels run on, and their scratch memory.
#pragma once

#include <stddef.h>

namespace stoker {

struct Trace;

// Consecutive threads that stay on some of the machine's logical CPUs, such as those of one NUMA node.
struct ThreadGroup {
    int threads;
    const int* cpus;
    int cpu_count;  // With 0, the threads run anywhere.
};

// A work-stealing pool for parallel loops. Only one thread at a time may call its methods.
class ThreadPool {
public:
    // Starts a worker for each thread but the first, which is whichever thread calls `run`. No group may be empty.
    ThreadPool(const ThreadGroup* groups, int group_count);
    explicit ThreadPool(int threads);
    ~ThreadPool();
    ThreadPool(const ThreadPool&) = delete;
    ThreadPool& operator=(const ThreadPool&) = delete;

    // Returns the number of threads that a job can use.
    int size() const;

    // Makes later jobs use only the first `threads` threads.
    void set_active_threads(int threads);

    // Calls task(i) for every i below `count`, on any thread, and returns when all calls are done. A thread mostly gets
    // consecutive tasks, so it can prefetch across them.
    template <class Task> void run(int count, const Task& task) {
        run(count, [](const void* context, int index) { (*static_cast<const Task*>(context))(index); }, &task);
    }

    // Calls task(pass, strip) for every pass over every strip. Each group of threads starts on the same strips in every
    // pass, in proportion to its size. src/stoker/runtimes/native/numa.py puts those strips on the group's node.
    template <class Task> void run(int passes, int strips, const Task& task) {
        run(passes * strips, [&](int index) {
            int first = 0, end = strips;
            narrow_to_group(index / passes, first, end);
            index -= first * passes;
            task(index / (end - first), first + index % (end - first));
        });
    }

    // Lets the workers sleep at once instead of spinning, which frees their cores. The next `run` wakes them.
    void pause();

    // Returns memory that is aligned to a cache line and valid until the next call for the same area.
    static constexpr int kScratchAreas = 4;
    void* scratch(size_t bytes, int area = 0);

    Trace* trace = nullptr;  // While this is set, the caller runs every task itself, and records the times.

private:
    void run(int count, void (*task)(const void*, int), const void* context);

    // Narrows the range of all strips, from 0 to `end`, to those of the group that has `strip`.
    void narrow_to_group(int strip, int& first, int& end) const;

    struct State;
    State* state_;
};

}  // namespace stoker
