#include "cpu/runtime/thread_pool.h"

#include <unistd.h>

#include <chrono>
#include <stdexcept>
#include <string>
#include <system_error>

namespace gbdist {
namespace {

// Loops follow each other within microseconds inside a tree, and waking a sleeper takes longer.
template <typename Ready>
bool spin_until(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!ready()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

// A thread's first exception allocates the runtime's record for it, and glibc ends the process if
// that fails. So allocate it before the first exception is the one for a lack of memory.
void prepare_to_throw() { [[maybe_unused]] volatile int in_flight = std::uncaught_exceptions(); }

}  // namespace

struct ThreadPool::Workers {
  std::mutex mutex;
  std::condition_variable started, finished;
  std::vector<std::thread> threads;
  std::atomic<u64> generation{0};
  std::atomic<int> helping{0};
  std::atomic<i64> next{0};
  bool open = false;  // A worker that wakes late stays out, so that no loop waits for a sleeper.
  bool stopping = false;
  i64 n_items = 0;
  void* context = nullptr;
  Call call = nullptr;
  std::exception_ptr error;

  void take_items(int thread) {
    try {
      for (i64 item; (item = next.fetch_add(1)) < n_items;) call(context, item, thread);
    } catch (...) {
      next = n_items;
      std::lock_guard<std::mutex> lock(mutex);
      if (!error) error = std::current_exception();
    }
  }

  void work(int thread) {
    prepare_to_throw();
    for (u64 seen = 0;;) {
      const auto has_news = [&] { return generation != seen; };
      spin_until(has_news);
      std::unique_lock<std::mutex> lock(mutex);
      started.wait(lock, has_news);
      seen = generation;
      if (stopping) return;
      if (!open) continue;
      ++helping;
      lock.unlock();
      take_items(thread);
      lock.lock();
      if (--helping == 0) finished.notify_one();
    }
  }
};

ThreadPool::ThreadPool(int n_threads) : n_threads_(larger(n_threads, 1)) { prepare_to_throw(); }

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
  {
    std::lock_guard<std::mutex> lock(workers_->mutex);
    workers_->stopping = true;
    ++workers_->generation;
  }
  workers_->started.notify_all();
  for (std::thread& thread : workers_->threads) thread.join();
  workers_.reset();
}

void ThreadPool::run(i64 n_items, void* context, Call call) {
  if (owner_ != getpid()) stop();
  if (!workers_) start();
  Workers& workers = *workers_;
  std::unique_lock<std::mutex> lock(workers.mutex);
  workers.n_items = n_items;
  workers.context = context;
  workers.call = call;
  workers.next = 0;
  workers.error = nullptr;
  workers.open = true;
  lock.unlock();
  ++workers.generation;
  lock.lock();  // A worker is now either waiting, or yet to look at the generation.
  lock.unlock();
  workers.started.notify_all();

  workers.take_items(0);

  const auto all_left = [&] { return workers.helping == 0; };
  spin_until(all_left);
  lock.lock();
  workers.open = false;
  workers.finished.wait(lock, all_left);
  if (workers.error) std::rethrow_exception(workers.error);
}

}  // namespace gbdist
