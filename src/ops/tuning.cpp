// The tuning table of this process.
#include "ops/tuning.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "core/describe.h"
#include "core/text.h"
#include "core/tuning_file.h"
#include "ops/product.h"

namespace nybl {
namespace {

using core::Arguments;
using core::GemmProblem;

/// From the first product of a call, whose kind tells the operation.
TuningKey key_of(const Arguments& check, const GemmProblem& p) {
  const Operation dense = p.gated ? Operation::swiglu : Operation::gemm;
  const Operation grouped = p.gated ? Operation::moe : Operation::grouped_gemm;
  return {check.device().type,
          p.grouped ? grouped : dense,
          p.x.dtype,
          p.w.dtype,
          p.options.precision,
          p.w.groups,
          p.n(),
          p.k(),
          static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(p.m())))};
}

/// What `configs` lists for a call with this key.
std::vector<Config> configs_for(const TuningKey& key) {
  const Device device{key.device_type};
  const std::int64_t m = std::min(key.m, core::kMaxDimension);
  const auto tensor = [&](DType dtype, std::initializer_list<std::int64_t> shape) {
    return MutableTensor(nullptr, dtype, device, shape);
  };
  const bool grouped = key.operation == Operation::grouped_gemm || key.operation == Operation::moe;
  const auto operand = [&](DType dtype, bool experts, std::int64_t rows,
                           std::int64_t cols) -> Operand {
    const auto shaped = [&](DType type, std::int64_t length) -> Tensor {
      return experts ? tensor(type, {key.experts, rows, length}) : tensor(type, {rows, length});
    };
    if (dtype != DType::mxfp4) return shaped(dtype, cols);
    return MXFP4{shaped(DType::u8, cols / 2), shaped(DType::u8, core::ceil_div(cols, 32))};
  };

  const Operand w = operand(key.w, grouped, key.n, key.k);
  if (key.operation == Operation::gemm || key.operation == Operation::grouped_gemm) {
    const Operand x = operand(key.x, false, m, key.k);
    const MutableTensor out = tensor(DType::bf16, {m, key.n});
    return grouped ? configs(GroupedGemmArgs{x, w, tensor(DType::i32, {key.experts}), out})
                   : configs(GemmArgs{x, w, out});
  }
  const MutableTensor x = tensor(key.x, {m, key.k});
  const FeedForward ffn{w, w, operand(key.w, grouped, key.k, key.n)};
  return grouped
             ? configs(MoeArgs{x, ffn, tensor(DType::i32, {m, 1}), tensor(DType::f32, {m, 1}), x})
             : configs(SwigluArgs{x, ffn, x});
}

TuningFile read_usable_rows(const char* operation, const std::string& path) {
  return core::read_tuning(operation, path, [](const TuningRow& row) {
    if (core::is_offered(row.config, configs_for(row.key))) return;
    throw Error(core::concat("this release has no ", to_string(row.config), " for these operands"));
  });
}

class Table {
 public:
  static Table& instance() {
    static Table table;
    return table;
  }

  void assign(std::span<const TuningRow> rows) {
    const std::unique_lock lock(mutex_);
    assign_locked(rows);
  }

  /// Without a table, which is usual, a call pays for one load of `state_`.
  bool has_rows() {
    if (state_ == State::unread) read_environment();
    return state_ == State::filled;
  }

  std::optional<Config> find(const TuningKey& key) {
    const std::shared_lock lock(mutex_);
    const auto row = rows_.find(key);
    return row == rows_.end() ? std::nullopt : std::optional(row->second);
  }

 private:
  enum class State : std::uint8_t { unread, empty, filled };

  /// If this throws, so does the next call: a wrong path must not pass as a table that is slow.
  void read_environment() {
    const std::unique_lock lock(mutex_);
    if (state_ != State::unread) return;
    const char* const path = std::getenv("NYBL_TUNING");
    const bool named = path != nullptr && *path != '\0';
    assign_locked((named ? read_usable_rows("NYBL_TUNING", path) : TuningFile{}).rows);
  }

  void assign_locked(std::span<const TuningRow> rows) {
    rows_.clear();
    for (const TuningRow& row : rows) rows_.emplace(row.key, row.config);
    state_ = rows_.empty() ? State::empty : State::filled;
  }

  std::atomic<State> state_ = State::unread;
  std::shared_mutex mutex_;
  std::map<TuningKey, Config> rows_;
};

}  // namespace

void ops::apply_tuning(const Arguments& check, std::initializer_list<GemmProblem*> products) {
  const GemmProblem& first = **products.begin();
  Table& table = Table::instance();
  if (first.options.config != Config{} || first.options.batch_invariant || !table.has_rows())
    return;
  const std::optional<Config> config = table.find(key_of(check, first));
  if (!config || *config == Config{}) return;
  // What a back end offers may differ within a bucket, and between packed and plain weights.
  for (const GemmProblem* product : products) {
    if (!offers(check.backend(), *product, *config)) return;
  }
  for (GemmProblem* product : products) product->options.config = *config;
}

TuningKey tuning_key(const GemmArgs& args, const Options& options) {
  Arguments check("gemm", core::Purpose::query);
  return key_of(check, core::describe(check, args, options));
}

TuningKey tuning_key(const GroupedGemmArgs& args, const Options& options) {
  Arguments check("grouped_gemm", core::Purpose::query);
  return key_of(check, core::describe(check, args, options));
}

TuningKey tuning_key(const SwigluArgs& args, const Options& options) {
  Arguments check("swiglu", core::Purpose::query);
  return key_of(check, core::describe(check, args, options).gated);
}

TuningKey tuning_key(const MoeArgs& args, const Options& options) {
  Arguments check("moe", core::Purpose::query);
  return key_of(check, core::describe(check, args, options).experts.gated);
}

std::vector<std::string> load_tuning(const std::string& path) {
  TuningFile file = read_usable_rows("load_tuning", path);
  Table::instance().assign(file.rows);
  return std::move(file.skipped);
}

void clear_tuning() { Table::instance().assign({}); }

}  // namespace nybl
