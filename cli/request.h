// What the command line asks for, as plain data.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "cli/problem_list.h"
#include "nybl/options.h"
#include "nybl/tensor.h"
#include "support/models.h"
#include "support/router.h"

namespace nybl::cli {

using support::Format;
using support::Model;
using support::Order;

struct Types {
  Format x = DType::bf16;
  Format w = DType::mxfp4;
  DType out = DType::bf16;
};

/// `gemm`, or with `routed` a `grouped_gemm` of m·top_k rows.
struct GemmRequest {
  Extents extents{};
  Types types{};
  Order x_order = Order::row_major;
  Order w_order = Order::row_major;
  support::Distribution distribution{};
  bool bias = false;
  std::optional<support::RouterSpec> routed{};
};

struct ListRequest {
  std::vector<Extents> problems;
  DType in = DType::bf16;
  DType out = DType::bf16;
  Order x_order = Order::row_major;
  Order w_order = Order::row_major;
  Order out_order = Order::row_major;
  float alpha = 1;
  float beta = 0;
  bool on_device = false;
  double tolerance = 0;
};

/// `moe` if the model has experts, else `swiglu`.
struct FeedForwardRequest {
  Model model{};
  std::int64_t tokens = 0;
  Types types{};
};

using Request = std::variant<GemmRequest, ListRequest, FeedForwardRequest>;

struct Tune {
  std::vector<Request> shapes;
  std::string file;
};

/// How any request is run.
struct Settings {
  Device device{};
  Options options{};
  std::uint64_t seed = 0;
  bool explain = false;  ///< Says what would be launched, and runs nothing.
  bool pack = true;
  bool check = true;
  bool cold = true;
  int warmup = 2;
  int iterations = 21;
};

}  // namespace nybl::cli
