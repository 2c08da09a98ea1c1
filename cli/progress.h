#pragma once

#include <cstddef>
#include <string>

namespace nybl::cli {

/// On standard error: a bar on a terminal, and otherwise one line as each step starts.
class ProgressBar {
 public:
  explicit ProgressBar(std::size_t steps);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  /// `share` of step number `step`, counted from 0, is done.
  void show(std::size_t step, double share, const std::string& label) const;

 private:
  std::size_t steps_;
  bool on_terminal_;
};

}  // namespace nybl::cli
