// Heartbeats from a thread that never takes the GIL.
//
// A Python thread falls silent whenever another holds the GIL, and its rank would be taken
// for frozen. This one stops only when the whole process does.

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "waiter.h"

namespace {

// Sends a zero byte on each socket, at once and then at every interval.
class Pulse {
 public:
  Pulse(std::vector<int> sockets, double seconds) : state_(std::make_unique<State>()) {
    State* state = state_.get();
    state->sockets = std::move(sockets);
    state->beat();
    try {
      state->thread = std::thread([state, interval = std::chrono::duration<double>(seconds)] {
        std::unique_lock lock(state->mutex);
        while (!state->wake.wait_for(lock, interval, [state] { return state->stopped; })) {
          state->beat();
        }
      });
    } catch (const std::system_error&) {
      throw std::runtime_error("can't start new thread");  // As Python says it.
    }
  }

  ~Pulse() {
    stop();
    // A forked child has the thread's state but not the thread, and cannot destroy it.
    if (forked()) static_cast<void>(state_.release());
  }

  // Call before closing a socket, as its number may be reused.
  void forget(int socket) {
    if (forked()) return;
    std::lock_guard lock(state_->mutex);
    auto& sockets = state_->sockets;
    sockets.erase(std::remove(sockets.begin(), sockets.end(), socket), sockets.end());
  }

  // Callers hold the GIL, so only one of them joins.
  void stop() {
    if (forked() || !state_->thread.joinable()) return;
    {
      std::lock_guard lock(state_->mutex);
      state_->stopped = true;
    }
    state_->wake.notify_one();
    state_->thread.join();
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable wake;
    std::vector<int> sockets;
    bool stopped = false;
    std::thread thread;

    // Errors are left for the reader of the socket to find.
    void beat() const {
      const char zero = 0;
      for (int socket : sockets) send(socket, &zero, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
  };

  bool forked() const { return getpid() != pid_; }

  std::unique_ptr<State> state_;
  pid_t pid_ = getpid();
};

}  // namespace

NB_MODULE(_pulse, module) {
  // Daemon threads may still hold a Pulse when the interpreter exits.
  nanobind::set_leak_warnings(false);
  nanobind::class_<Pulse>(module, "Pulse")
      .def(nanobind::init<std::vector<int>, double>())
      .def("forget", &Pulse::forget)
      .def("stop", &Pulse::stop);
  nanobind::class_<gbdist::Waiter>(module, "Waiter")
      .def(nanobind::init<>())
      .def("wait", &gbdist::Waiter::wait, nanobind::call_guard<nanobind::gil_scoped_release>());
}
