// The tuning table of this process.
#include "ops/tuning.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "core/describe.h"
#include "core/text.h"
#include "core/tuning_file.h"

namespace nybl {
namespace {

using core::Arguments;
using core::GemmProblem;

/// What `configs` lists for a call with this key.
std::vector<Config> configs_for(TuningKey key) {
  if (key.operation == Operation::swiglu_down || key.operation == Operation::moe_down) {
    key.operation =
        key.operation == Operation::moe_down ? Operation::grouped_gemm : Operation::gemm;
    std::swap(key.n, key.k);
  }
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
    switch (core::format_of(dtype)) {
      case core::Format::bf16:
      case core::Format::f16:
      case core::Format::f32:
        return shaped(dtype, cols);
      case core::Format::mxfp4:
        return MXFP4{shaped(DType::u8, cols / 2), shaped(DType::u8, core::ceil_div(cols, 32))};
      case core::Format::fp8:
        return FP8{shaped(DType::u8, cols), shaped(DType::f32, 1), {1, static_cast<int>(cols)}};
      case core::Format::nvfp4:
        return NVFP4{shaped(DType::u8, cols / 2), shaped(DType::u8, core::ceil_div(cols, 16)),
                     experts ? tensor(DType::f32, {key.experts}) : tensor(DType::f32, {})};
      case core::Format::int4:
        return INT4{shaped(DType::u8, cols / 2), shaped(DType::bf16, 1)};
    }
    core::unknown_case();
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

TuningKey ops::key_of(const Arguments& check, const GemmProblem& first) {
  const Operation dense = first.activation ? Operation::swiglu : Operation::gemm;
  const Operation grouped = first.activation ? Operation::moe : Operation::grouped_gemm;
  return {check.device().type,
          first.grouped ? grouped : dense,
          core::row_of(first.x.format).dtype,
          core::row_of(first.w.format).dtype,
          first.options.precision,
          first.w.groups,
          first.n(),
          first.k(),
          static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(first.m())))};
}

bool ops::tune(const Arguments& check, Products products) {
  const auto is_open = [](const GemmProblem* product) {
    return product->options.config == Config{} && !product->options.batch_invariant;
  };
  Table& table = Table::instance();
  if (!std::ranges::all_of(products, is_open) || !table.has_rows()) return false;
  const TuningKey key = key_of(check, *products.front());
  const Config shared = table.find(key).value_or(Config{});
  const Config last = products.size() == 1 ? shared : table.find(down_key(key)).value_or(shared);
  // What a back end offers may differ within a bucket, and between packed and plain weights.
  const auto is_offered = [&](const Config& config, Products some) {
    return config == Config{} || offers(check.backend(), some, config);
  };
  if (!is_offered(shared, products.first(1)) || !is_offered(last, products.last(1))) return false;
  products.front()->options.config = shared;
  products.back()->options.config = last;
  return shared != Config{} || last != Config{};
}

std::vector<std::string> load_tuning(const std::string& path) {
  TuningFile file = read_usable_rows("load_tuning", path);
  Table::instance().assign(file.rows);
  return std::move(file.skipped);
}

void clear_tuning() { Table::instance().assign({}); }

}  // namespace nybl
