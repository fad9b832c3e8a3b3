// A small thread pool. Its workers spin only briefly before they sleep, so that ranks can share
// cores. Unlike OpenMP's, it does not hang in a forked child.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "common/portable.h"

namespace gbdist {

class ThreadPool {
 public:
  // The loops of a simulated pool so far: the seconds that they took, and the seconds that they
  // would have taken with a core for each thread.
  struct Simulation {
    i64 loops;
    double work, span;
  };

  // Threads start with the first loop that has work for them. A simulated pool starts none: the
  // caller runs and times every item, as the thread that would have been free first. That lets
  // benchmarks/stages find what would limit a fit on more cores than the machine has.
  explicit ThreadPool(int n_threads, bool simulated = false);
  ~ThreadPool();

  int size() const { return n_threads_; }
  const Simulation& simulation() const { return simulation_; }

  // Calls body(item, thread) for each item below n_items, handed out in ascending order, and
  // rethrows the first exception. The caller is thread 0. One loop runs at a time.
  template <typename Body>
  void for_each(i64 n_items, Body&& body) {
    if (n_threads_ == 1 || n_items <= 1) {
      for (i64 item = 0; item < n_items; ++item) body(item, 0);
      return;
    }
    auto* address = &body;
    run(n_items, &address, [](void* context, i64 item, int thread) {
      (**static_cast<decltype(address)*>(context))(item, thread);
    });
  }

  // Calls body(begin, end, thread) on ranges of `grain` items that cover [0, length).
  template <typename Body>
  void for_ranges(i64 length, i64 grain, Body&& body) {
    for_each((length + grain - 1) / grain, [&](i64 item, int thread) {
      body(item * grain, smaller(length, (item + 1) * grain), thread);
    });
  }

  // Joins the threads. A later loop starts them again.
  void stop();

 private:
  using Call = void (*)(void*, i64, int);
  struct Workers;

  void start();
  void run(i64 n_items, void* context, Call call);
  void simulate(i64 n_items, void* context, Call call);

  int n_threads_;
  bool simulated_;
  Simulation simulation_ = {};
  pid_t owner_ = 0;
  std::unique_ptr<Workers> workers_;
};

}  // namespace gbdist
