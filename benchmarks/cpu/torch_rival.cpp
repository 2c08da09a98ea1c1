#include <fmt/core.h>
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

/// A process that answers each line on its input with the seconds that a call took.
class Torch::Child {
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

  double run(const std::string& request) const {
    double seconds = 0;
    if (send(channel_, request.data(), request.size(), MSG_NOSIGNAL) != std::ssize(request) ||
        recv(channel_, &seconds, sizeof seconds, MSG_WAITALL) != sizeof seconds) {
      throw std::runtime_error("torch did not answer");
    }
    return seconds;
  }

 private:
  int channel_ = -1;
  pid_t id_ = 0;
};

Torch::Torch(const std::string& python)
    : child_(std::make_shared<Child>(std::vector<std::string>{
          python, NYBL_TORCH_RIVAL, std::to_string(omp_get_max_threads())})) {}

Contender Torch::linear(const Gemm& gemm, const std::string& dtype) const {
  const auto [m, n, k] = gemm.shape;
  const std::string request =
      fmt::format("{} {} {} {} {} {}\n", dtype, m, n, k, gemm.cycled_bytes(), kLeastCalls);
  return [child = child_, request] { return child->run(request); };
}

}  // namespace nybl::bench
