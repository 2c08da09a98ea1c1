#include <algorithm>
#include <array>
#include <numeric>

#include "nybl/reference.h"
#include "reference/activation.h"
#include "reference/checks.h"
#include "reference/elements.h"

namespace nybl::reference {
namespace {

double dot(std::span<const double> a, std::span<const double> b) {
  std::array<double, 8> sums{};  // Several, so that no addition waits for the last.
  std::size_t k = 0;
  for (; k + sums.size() <= a.size(); k += sums.size()) {
#pragma GCC unroll 8
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += a[k + lane] * b[k + lane];
  }
  for (; k < a.size(); ++k) sums[0] += a[k] * b[k];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

Rows load_rows(const Operand& x, std::int64_t begin, std::int64_t end) {
  Rows rows(end - begin, extents(x)[2]);
#pragma omp parallel for if (uses_threads(rows.count() * rows.length()))
  for (std::int64_t row = begin; row < end; ++row) load_row(x, 0, row, rows[row - begin]);
  return rows;
}

void store_rows(const Rows& rows, const MutableTensor& out, std::int64_t begin = 0) {
#pragma omp parallel for if (uses_threads(rows.count() * rows.length()))
  for (std::int64_t row = 0; row < rows.count(); ++row) {
    for (std::int64_t col = 0; col < rows.length(); ++col) {
      store(out, {0, begin + row, col}, rows[row][col]);
    }
  }
}

/// x·w[group]ᵀ + bias[group]. Decodes a few weight rows at a time, which then stay in the cache.
Rows linear(const Rows& x, const Operand& w, const std::optional<Tensor>& bias,
            std::int64_t group = 0) {
  constexpr std::int64_t kPanel = 8;
  const std::int64_t features = extents(w)[1];
  Rows y(x.count(), features);
  if (x.count() == 0) return y;
#pragma omp parallel for schedule(dynamic) if (uses_threads(features * (x.length() + x.count())))
  for (std::int64_t first = 0; first < features; first += kPanel) {
    Rows panel(std::min(kPanel, features - first), x.length());
    for (std::int64_t n = 0; n < panel.count(); ++n) load_row(w, group, first + n, panel[n]);
    for (std::int64_t m = 0; m < x.count(); ++m) {
      for (std::int64_t n = 0; n < panel.count(); ++n) {
        y[m][first + n] = dot(x[m], panel[n]) + (bias ? load(*bias, {0, group, first + n}) : 0);
      }
    }
  }
  return y;
}

Rows feed_forward(const Rows& x, const FeedForward& ffn, std::int64_t expert = 0) {
  Rows h = linear(x, ffn.up, ffn.up_bias, expert);
  const Rows gate = ffn.gate ? linear(x, *ffn.gate, ffn.gate_bias, expert) : Rows(0, 0);
  for (std::int64_t row = 0; row < h.count(); ++row) {
    for (std::int64_t col = 0; col < h.length(); ++col) {
      double& value = h[row][col];
      value = ffn.gate ? activate(gate[row][col], ffn.activation) * up_factor(value, ffn.activation)
                       : activate(value, ffn.activation);
    }
  }
  return linear(h, ffn.down, ffn.down_bias, expert);
}

/// For each expert, the indices in `ids` that choose it.
std::vector<std::vector<Dims>> choices_of(const MoeArgs& args) {
  const std::int64_t experts = extents(args.ffn.up)[0];
  const auto is_below = [](double index, std::int64_t count) {
    return index >= 0 && index < static_cast<double>(count);
  };
  std::vector<std::vector<Dims>> choices(experts);
  for (std::int64_t token = 0; token < args.ids.shape[0]; ++token) {
    for (std::int64_t j = 0; j < args.ids.shape[1]; ++j) {
      double id = load(args.ids, {0, token, j});
      if (const std::optional<Tensor>& map = args.expert_map) {
        id = is_below(id, map->shape[0]) ? load(*map, {0, 0, static_cast<std::int64_t>(id)}) : -1;
      }
      if (is_below(id, experts)) choices[static_cast<std::size_t>(id)].push_back({0, token, j});
    }
  }
  return choices;
}

}  // namespace

void gemm(const GemmArgs& args) {
  check("reference::gemm", args, Options{});
  store_rows(linear(load_rows(args.x, 0, args.out.shape[0]), args.w, args.bias), args.out);
}

void grouped_gemm(const GroupedGemmArgs& args) {
  check("reference::grouped_gemm", args, Options{});
  std::int64_t begin = 0;
  for (std::int64_t group = 0; group < args.ends.shape[0]; ++group) {
    const auto end = static_cast<std::int64_t>(load(args.ends, {0, 0, group}));
    store_rows(linear(load_rows(args.x, begin, end), args.w, args.bias, group), args.out, begin);
    begin = end;
  }
  store_rows(Rows(args.out.shape[0] - begin, args.out.shape[1]), args.out, begin);
}

void gemm_list(const GemmListArgs& args) {
  std::vector<DeviceListProblem> unused;
  check("reference::gemm_list", args, Options{}, unused);
  for (const ListProblem& p : args.problems) {
    Rows y = linear(load_rows(p.x, 0, p.x.shape[0]), p.w, std::nullopt);
    for (std::int64_t m = 0; m < y.count(); ++m) {
      for (std::int64_t n = 0; n < y.length(); ++n) {
        y[m][n] = p.alpha * y[m][n] + (p.beta != 0 ? p.beta * load(p.out, {0, m, n}) : 0);
      }
    }
    store_rows(y, p.out);
  }
}

void swiglu(const SwigluArgs& args) {
  check("reference::swiglu", args, Options{});
  store_rows(feed_forward(load_rows(args.x, 0, args.x.shape[0]), args.ffn), args.out);
}

void moe(const MoeArgs& args) {
  check("reference::moe", args, Options{});
  const std::vector<std::vector<Dims>> choices = choices_of(args);
  const Operand tokens = args.x_scales ? Operand(FP8{args.x, *args.x_scales, {1, 128}}) : args.x;
  Rows sum(args.x.shape[0], args.x.shape[1]);
  for (std::int64_t expert = 0; expert < std::ssize(choices); ++expert) {
    const std::vector<Dims>& chosen = choices[expert];
    Rows x(std::ssize(chosen), sum.length());
    for (std::int64_t row = 0; row < x.count(); ++row) {
      load_row(tokens, 0, chosen[row][1], x[row]);
      const double weight = args.weigh_input ? load(args.weights, chosen[row]) : 1;
      for (double& value : x[row]) value *= weight;
    }
    const Rows y = feed_forward(x, args.ffn, expert);
    for (std::int64_t row = 0; row < y.count(); ++row) {
      const double weight = args.weigh_input ? 1 : load(args.weights, chosen[row]);
      const std::span<double> total = sum[chosen[row][1]];
      for (std::int64_t col = 0; col < y.length(); ++col) total[col] += weight * y[row][col];
    }
  }
  store_rows(sum, args.out);
}

}  // namespace nybl::reference
