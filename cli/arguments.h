#pragma once

#include <variant>

#include "cli/request.h"

namespace nybl::cli {

inline constexpr int kExitWrongResult = 1;
inline constexpr int kExitError = 2;

/// The help or a usage error has been printed already.
struct Exit {
  int status = 0;
};

struct Info {};

using Action = std::variant<Exit, Info, Request, Tune>;

struct Invocation {
  Action action{};
  Settings settings{};
  bool json = false;
};

Invocation parse_arguments(int argc, const char* const* argv);

}  // namespace nybl::cli
