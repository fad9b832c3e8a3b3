#include "cpu/runtime/thread_pool.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

namespace gbdist {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Loops follow each other within microseconds inside a tree, and waking a sleeper takes longer.
template <typename Ready>
bool spin_until(Ready ready) {
  const auto deadline = Clock::now() + std::chrono::microseconds(200);
  while (!ready()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

// A thread's first exception allocates the runtime's record for it, and glibc ends the process if
// that fails. So allocate it before the first exception is the one for a lack of memory.
void prepare_to_throw() { [[maybe_unused]] volatile int in_flight = std::uncaught_exceptions(); }

}  // namespace

// A loop takes no lock unless a thread sleeps, or many threads would queue for it at every loop.
struct ThreadPool::Workers {
  // Where threads wait for a change to an atomic variable.
  class Waiters {
   public:
    template <typename Ready>
    void wait(Ready ready) {
      if (spin_until(ready)) return;
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleeping_;
      changed_.wait(lock, ready);
      --sleeping_;
    }

    // Call after the change.
    void wake() {
      if (sleeping_ == 0) return;
      mutex_.lock();  // A sleeper is now either waiting, or yet to look at the variable.
      mutex_.unlock();
      changed_.notify_all();
    }

   private:
    std::atomic<int> sleeping_{0};
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  std::vector<std::thread> threads;
  Waiters idle, caller;
  alignas(64) std::atomic<u64> generation{0};
  std::atomic<bool> stopping{false};
  i64 n_items = 0;
  void* context = nullptr;
  Call call = nullptr;
  // A worker that wakes late stays out, so that no loop waits for a sleeper.
  alignas(64) std::atomic<bool> open{false};
  alignas(64) std::atomic<int> helping{0};
  alignas(64) std::atomic<i64> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;

  void take_items(int thread) {
    try {
      for (i64 item; (item = next.fetch_add(1)) < n_items;) call(context, item, thread);
    } catch (...) {
      next = n_items;
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }

  void work(int thread) {
    prepare_to_throw();
    for (u64 seen = 0;;) {
      idle.wait([&] { return generation != seen; });
      seen = generation;
      if (stopping) return;
      if (!open) continue;
      ++helping;
      if (open) take_items(thread);  // The caller closes the loop before it counts the helpers.
      if (--helping == 0) caller.wake();
    }
  }
};

ThreadPool::ThreadPool(int n_threads, bool simulated)
    : n_threads_(larger(n_threads, 1)), simulated_(simulated) {
  prepare_to_throw();
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::start() {
  owner_ = getpid();
  workers_ = std::make_unique<Workers>();
  for (int thread = 1; thread < n_threads_; ++thread) {
    try {
      workers_->threads.emplace_back(&Workers::work, workers_.get(), thread);
    } catch (const std::system_error& error) {
      stop();
      // Python's own words for this, by which gbdist/_resources.py adds the remedy.
      throw std::runtime_error("can't start new thread, after " + std::to_string(thread) + " of " +
                               std::to_string(n_threads_) + " (" + error.what() + ")");
    }
  }
}

void ThreadPool::stop() {
  if (!workers_) return;
  if (owner_ != getpid()) {
    static_cast<void>(workers_.release());  // Its threads and locks belong to the parent process.
    return;
  }
  workers_->stopping = true;
  ++workers_->generation;
  workers_->idle.wake();
  for (std::thread& thread : workers_->threads) thread.join();
  workers_.reset();
}

void ThreadPool::run(i64 n_items, void* context, Call call) {
  if (simulated_) return simulate(n_items, context, call);
  if (owner_ != getpid()) stop();
  if (!workers_) start();
  Workers& workers = *workers_;
  workers.n_items = n_items;
  workers.context = context;
  workers.call = call;
  workers.next = 0;
  workers.open = true;
  ++workers.generation;
  workers.idle.wake();

  workers.take_items(0);

  workers.open = false;
  workers.caller.wait([&] { return workers.helping == 0; });
  if (workers.failed.exchange(false)) std::rethrow_exception(std::exchange(workers.error, nullptr));
}

void ThreadPool::simulate(i64 n_items, void* context, Call call) {
  const auto entered = Clock::now();
  std::vector<double> busy(n_threads_);
  for (i64 item = 0; item < n_items; ++item) {
    const int thread = std::min_element(busy.begin(), busy.end()) - busy.begin();
    const auto started = Clock::now();
    call(context, item, thread);
    busy[thread] += seconds_since(started);
  }
  ++simulation_.loops;
  simulation_.span += *std::max_element(busy.begin(), busy.end());
  simulation_.work += seconds_since(entered);
}

}  // namespace gbdist
