#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "nybl/export.h"
#include "nybl/tensor.h"

namespace nybl {

enum class Precision : std::uint8_t {
  full,  ///< Operands as given; FP32 or exact integer sums.
  fast,  ///< Also FP8 tensor cores, and float activations rounded to 8 bits.
};

enum class TensormapUpdate : std::uint8_t { smem, gmem };

/// Thread blocks that share loads: `m` along tokens, `n` along output features.
struct Cluster {
  int m = 1;
  int n = 1;

  bool operator==(const Cluster&) const = default;
};

/// How a product is cut up. The library chooses whatever is left empty.
struct Config {
  std::optional<int> tile_m{};  ///< Tokens.
  std::optional<int> tile_n{};  ///< Output features.
  std::optional<int> tile_k{};  ///< The reduction.
  std::optional<int> split_k{};
  std::optional<Cluster> cluster{};
  std::optional<TensormapUpdate> tensormap_update{};

  bool operator==(const Config&) const = default;
};

NYBL_API std::string to_string(const Config& config);

struct Options {
  Precision precision = Precision::full;
  /// A row's bits depend neither on the other rows nor on their number.
  bool batch_invariant = false;
  Config config{};
  /// For the second product of `swiglu` and `moe`, if it is not to have `config` too.
  std::optional<Config> down_config{};
};

/// Where a call runs, and its scratch memory. Concurrent calls need separate workspaces.
struct Context {
  Stream stream = nullptr;
  Buffer workspace{};
  /// If set, a call that needs a workspace gets it from here, once, and `workspace` is not used.
  /// That spares the caller `workspace_size`, which checks the arguments a second time.
  std::function<Buffer(std::size_t bytes)> allocate{};
};

}  // namespace nybl
