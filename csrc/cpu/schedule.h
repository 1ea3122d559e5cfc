// Shares images among threads. No result depends on the sharing.
#pragma once

#include "image.h"

namespace equidyn::EQUIDYN_ISA {

// Waking a thread costs about as much as this many vector operations.
constexpr double work_per_thread = 20000;

inline int useful_threads(int threads, double work) {
  return int(std::clamp(work / work_per_thread, 1.0, double(threads)));
}

struct Task {
  int64_t image;
  int64_t stage;
  int thread;
  int slot;  // which of the min(images, threads) image buffers to use
  Part part;
};

// Calls `prepare` and then `work` for every stage of every image in [first, first + images). A thread takes
// whole images while there are enough; the rest are split, with all parts prepared before any is worked on.
template <class Prepare, class Work>
void schedule(int64_t first, int64_t images, int64_t stages, int threads, Prepare&& prepare, Work&& work) {
  const int64_t each = images / threads;
  if (each > 0)
    parallel(threads, [&](int thread) {
      for (int64_t i = 0; i < each; ++i)
        for (int64_t stage = 0; stage < stages; ++stage) {
          const Task task{first + thread * each + i, stage, thread, thread, {0, 1}};
          prepare(task);
          work(task);
        }
    });

  const int rest = int(images % threads);
  if (rest == 0) return;
  const int parts = threads / rest;
  for (int64_t stage = 0; stage < stages; ++stage) {
    const auto task = [&](int thread) {
      return Task{
          first + threads * each + thread / parts, stage, thread, thread / parts, {thread % parts, parts}};
    };
    parallel(rest * parts, [&](int thread) { prepare(task(thread)); });
    parallel(rest * parts, [&](int thread) { work(task(thread)); });
  }
}

}  // namespace equidyn::EQUIDYN_ISA
