#include "cli/progress.h"

#include <unistd.h>

#include <cstdio>

namespace nybl::cli {
namespace {

constexpr std::size_t kWidth = 20;
constexpr const char* kClearLine = "\r\033[K";

}  // namespace

ProgressBar::ProgressBar(std::size_t steps)
    : steps_(steps), on_terminal_(isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (on_terminal_) std::fputs(kClearLine, stderr);
}

void ProgressBar::show(std::size_t step, double share, const std::string& label) const {
  if (!on_terminal_) {
    if (share == 0) std::fprintf(stderr, "[%zu/%zu] %s\n", step + 1, steps_, label.c_str());
    return;
  }
  const double done = (step + share) / steps_;
  std::string bar(static_cast<std::size_t>(done * kWidth), '#');
  bar.resize(kWidth, '.');
  // The label is cut so that the line fits 80 columns: one that wraps cannot be redrawn.
  std::fprintf(stderr, "%s[%s] %3.0f%% %.50s", kClearLine, bar.c_str(), 100 * done, label.c_str());
}

}  // namespace nybl::cli
