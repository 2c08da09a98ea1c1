#include <omp.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "rivals.h"

namespace nybl::bench {
namespace {

/// A process that answers each byte on its input with the seconds that a run took.
class Child {
 public:
  explicit Child(std::vector<std::string> words) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      throw std::runtime_error("cannot open a channel to torch");
    }
    channel_ = ends[0];
    std::vector<char*> arguments(words.size() + 1);
    for (std::size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    const int error =
        posix_spawnp(&id_, arguments[0], &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (error != 0) throw std::runtime_error("cannot start " + words[0]);
  }

  ~Child() {
    close(channel_);
    waitpid(id_, nullptr, 0);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  double run() const {
    double seconds = 0;
    if (send(channel_, "\n", 1, MSG_NOSIGNAL) != 1 ||
        recv(channel_, &seconds, sizeof seconds, MSG_WAITALL) != sizeof seconds) {
      throw std::runtime_error("torch did not answer");
    }
    return seconds;
  }

 private:
  int channel_ = -1;
  pid_t id_ = 0;
};

}  // namespace

Contender torch_gemm(const GemmShape& shape, const std::string& python) {
  using std::to_string;
  const auto child = std::make_shared<Child>(
      std::vector<std::string>{python, NYBL_TORCH_RIVAL, to_string(shape.m), to_string(shape.n),
                               to_string(shape.k), to_string(omp_get_max_threads())});
  return [child] { return child->run(); };
}

}  // namespace nybl::bench
