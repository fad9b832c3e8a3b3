#include "cpu/runtime/thread_pool.h"

#include <unistd.h>

#include <chrono>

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

}  // namespace

struct ThreadPool::Crew {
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

ThreadPool::ThreadPool(int n_threads) : n_threads_(larger(n_threads, 1)) {}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  if (!crew_) return;
  if (owner_ != getpid()) {
    static_cast<void>(crew_.release());  // Its threads and locks belong to the parent process.
    return;
  }
  {
    std::lock_guard<std::mutex> lock(crew_->mutex);
    crew_->stopping = true;
    ++crew_->generation;
  }
  crew_->started.notify_all();
  for (std::thread& thread : crew_->threads) thread.join();
  crew_.reset();
}

void ThreadPool::run(i64 n_items, void* context, Call call) {
  if (owner_ != getpid()) stop();
  if (!crew_) {
    owner_ = getpid();
    crew_ = std::make_unique<Crew>();
    for (int thread = 1; thread < n_threads_; ++thread) {
      crew_->threads.emplace_back(&Crew::work, crew_.get(), thread);
    }
  }
  Crew& crew = *crew_;
  std::unique_lock<std::mutex> lock(crew.mutex);
  crew.n_items = n_items;
  crew.context = context;
  crew.call = call;
  crew.next = 0;
  crew.error = nullptr;
  crew.open = true;
  lock.unlock();
  ++crew.generation;
  lock.lock();  // A worker is now either waiting, or yet to look at the generation.
  lock.unlock();
  crew.started.notify_all();

  crew.take_items(0);

  const auto all_left = [&] { return crew.helping == 0; };
  spin_until(all_left);
  lock.lock();
  crew.open = false;
  crew.finished.wait(lock, all_left);
  if (crew.error) std::rethrow_exception(crew.error);
}

}  // namespace gbdist
