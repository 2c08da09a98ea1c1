#include "core/fork.h"

#include <omp.h>
#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <fstream>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>

namespace nybl::core {
namespace {

/// Never destroyed, since its thread waits for work until the process ends.
class Deputy {
 public:
  Deputy() { std::thread(&Deputy::serve, this).detach(); }

  void run(const std::function<void()>& work) {
    std::unique_lock lock(mutex_);
    threads_ = omp_get_max_threads();
    work_ = &work;
    changed_.notify_one();
    changed_.wait(lock, [&] { return work_ == nullptr; });
  }

 private:
  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return work_ != nullptr; });
      omp_set_num_threads(threads_);
      (*work_)();
      work_ = nullptr;
      changed_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void()>* work_ = nullptr;
  int threads_ = 1;
};

/// Linux's PF_FORKNOEXEC, which tells of a fork from before the library was loaded.
bool forked_without_exec() {
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int skipped = 0; skipped < 6; ++skipped) fields >> line;
  unsigned flags = 0;
  fields >> flags;
  return (flags & 0x40U) != 0;
}

bool forked = forked_without_exec();
Deputy* deputy = nullptr;  // Only the thread that forked uses it.

[[maybe_unused]] const int kHandler = pthread_atfork(nullptr, nullptr, [] {
  forked = true;
  deputy = nullptr;
});

}  // namespace

bool survived_fork() { return forked && gettid() == getpid(); }

void run_on_deputy(const std::function<void()>& work) {
  if (deputy == nullptr) deputy = new Deputy;
  deputy->run(work);
}

}  // namespace nybl::core
