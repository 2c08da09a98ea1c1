#include "core/files.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <random>
#include <system_error>
#include <tuple>

#include "core/text.h"

namespace nybl::core {
namespace {

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

using File = std::unique_ptr<std::FILE, Close>;

[[noreturn]] void fail(const char* operation, const std::string& path, int code) {
  throw Error(concat(operation, ": ", path, ": ", std::generic_category().message(code)));
}

/// A shell leaves the tilde of `--file=~/x` as it is, and other callers have no shell.
std::string expanded(const std::string& path) {
  const char* const home = std::getenv("HOME");
  return home != nullptr && path.starts_with("~/") ? home + path.substr(1) : path;
}

std::string read_all(const char* operation, const std::string& path, std::FILE* file) {
  constexpr std::size_t kLargest = 64 << 20;  // So that a checkpoint named by mistake fails early.
  std::string content;
  std::array<char, 4096> chunk{};
  while (const std::size_t count = std::fread(chunk.data(), 1, chunk.size(), file)) {
    content.append(chunk.data(), count);
    if (content.size() > kLargest) fail(operation, path, EFBIG);
  }
  if (std::ferror(file) != 0) fail(operation, path, errno);
  return content;
}

/// Makes the file if there is none. It is locked until it is closed.
File open_locked(const char* operation, const std::string& path, struct stat& status) {
  while (true) {
    File file(std::fopen(expanded(path).c_str(), "a+be"));
    if (!file || fstat(fileno(file.get()), &status) != 0) fail(operation, path, errno);
    if (!S_ISREG(status.st_mode)) fail(operation, path, EINVAL);
    if (flock(fileno(file.get()), LOCK_EX) != 0) {
      if (errno == EINTR) continue;
      fail(operation, path, errno);
    }
    // Whoever held the lock may have put another file under this name.
    struct stat named {};
    if (stat(expanded(path).c_str(), &named) == 0 && named.st_ino == status.st_ino) return file;
  }
}

/// Returns 0, or the system's reason.
int replace(const std::string& target, const struct stat& old, const std::string& content) {
  const std::string temporary = concat(target, ".", std::random_device()(), ".tmp");
  const File file(std::fopen(temporary.c_str(), "wbxe"));
  if (!file) return errno;
  const int descriptor = fileno(file.get());
  // Only root may keep the owner, and only a member the group.
  std::ignore = fchown(descriptor, geteuid() == 0 ? old.st_uid : geteuid(), old.st_gid);
  const bool done = fchmod(descriptor, old.st_mode & 0777) == 0 &&
                    std::fwrite(content.data(), 1, content.size(), file.get()) == content.size() &&
                    std::fflush(file.get()) == 0 && fsync(descriptor) == 0 &&
                    std::rename(temporary.c_str(), target.c_str()) == 0;
  if (done) return 0;
  const int code = errno;
  std::remove(temporary.c_str());
  return code;
}

}  // namespace

std::string read_file(const char* operation, const std::string& path) {
  const File file(std::fopen(expanded(path).c_str(), "rbe"));
  if (!file) fail(operation, path, errno);
  return read_all(operation, path, file.get());
}

void change_file(const char* operation, const std::string& path,
                 const std::function<std::string(const std::string&)>& change) {
  const bool existed = access(expanded(path).c_str(), F_OK) == 0;
  struct stat status {};
  const File file = open_locked(operation, path, status);
  std::error_code error;
  const std::string target = std::filesystem::canonical(expanded(path), error);  // Keeps a link.
  if (error) fail(operation, path, error.value());

  const std::string old = read_all(operation, path, file.get());
  const std::string content = change(old);
  const int code = content == old ? 0 : replace(target, status, content);
  const bool only_for_the_lock = !existed && old.empty() && (content.empty() || code != 0);
  if (only_for_the_lock) std::remove(target.c_str());
  if (code != 0) fail(operation, path, code);
}

}  // namespace nybl::core
