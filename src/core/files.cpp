#include "core/files.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <random>
#include <system_error>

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

}  // namespace

std::string read_file(const char* operation, const std::string& path) {
  constexpr std::size_t kLargest = 64 << 20;  // So that a checkpoint named by mistake fails early.
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail(operation, path, errno);
  std::string content;
  std::array<char, 4096> chunk{};
  while (const std::size_t count = std::fread(chunk.data(), 1, chunk.size(), file.get())) {
    content.append(chunk.data(), count);
    if (content.size() > kLargest) fail(operation, path, EFBIG);
  }
  if (std::ferror(file.get()) != 0) fail(operation, path, errno);
  return content;
}

void replace_file(const char* operation, const std::string& path, std::string_view content) {
  std::error_code error;
  const std::string target = std::filesystem::weakly_canonical(path, error);  // Keeps a link.
  if (error) fail(operation, path, error.value());
  struct stat old {};
  const bool exists = stat(target.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode))
    fail(operation, path, S_ISDIR(old.st_mode) ? EISDIR : EINVAL);

  const std::string temporary = concat(target, ".", std::random_device()(), ".tmp");
  const File file(std::fopen(temporary.c_str(), "wbxe"));
  if (!file) fail(operation, path, errno);
  const bool done = (!exists || fchmod(fileno(file.get()), old.st_mode & 0777) == 0) &&
                    std::fwrite(content.data(), 1, content.size(), file.get()) == content.size() &&
                    std::fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0 &&
                    std::rename(temporary.c_str(), target.c_str()) == 0;
  if (done) return;
  const int code = errno;
  std::remove(temporary.c_str());
  fail(operation, path, code);
}

}  // namespace nybl::core
