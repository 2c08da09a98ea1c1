// A table of measured Configs. It is used where the caller gives no Config and `batch_invariant`
// is off; for any other call, and any shape that it lacks, the back end chooses.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "nybl/export.h"
#include "nybl/feed_forward.h"
#include "nybl/gemm.h"
#include "nybl/options.h"

namespace nybl {

/// The row of a layer serves both its products, unless the second has a row of its own.
enum class Operation : std::uint8_t { gemm, grouped_gemm, swiglu, moe, swiglu_down, moe_down };

struct TuningKey {
  DeviceType device_type = DeviceType::cpu;
  Operation operation = Operation::gemm;
  DType x = DType::bf16;
  DType w = DType::bf16;
  Precision precision = Precision::full;
  std::int64_t experts = 1;
  std::int64_t n = 0;  ///< H for `swiglu` and `moe`.
  std::int64_t k = 0;  ///< D for `swiglu` and `moe`.
  std::int64_t m = 1;  ///< The rows (T·top_k for `moe`), rounded up to a power of two.

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 misreads the 0 that this compares with.
  auto operator<=>(const TuningKey&) const = default;
};

/// That of the second product, given that of `swiglu` or `moe`.
inline TuningKey down_key(TuningKey layer) {
  layer.operation =
      layer.operation == Operation::moe ? Operation::moe_down : Operation::swiglu_down;
  return layer;
}

struct TuningRow {
  TuningKey key;
  Config config;

  bool operator==(const TuningRow&) const = default;
};

/// The row that this call would look for. Reads no pointer and no stride.
NYBL_API TuningKey tuning_key(const GemmArgs& args, const Options& options = {});
NYBL_API TuningKey tuning_key(const GroupedGemmArgs& args, const Options& options = {});
NYBL_API TuningKey tuning_key(const SwigluArgs& args, const Options& options = {});
NYBL_API TuningKey tuning_key(const MoeArgs& args, const Options& options = {});

struct TuningFile {
  std::vector<TuningRow> rows;
  std::vector<std::string> skipped;  ///< "path:line: reason" for each row that could not be read.
};

/// Reads a CSV file, for all back ends. A file that cannot be read, is not UTF-8 or has no header
/// is an `Error`. Here and below, a path may start with "~/".
NYBL_API TuningFile read_tuning(const std::string& path);

/// Replaces the file at once, so that a reader or a crash sees either the old one or the new one.
NYBL_API void write_tuning(const std::string& path, std::span<const TuningRow> rows);

/// Puts each row in place of the one with its key, or after the last. All else in the file stays as
/// it is, and processes that update it at once lose nothing. A file with a row that cannot be read
/// is an `Error`, and is left unchanged. With no rows, this only checks that the file can be
/// updated.
NYBL_API void update_tuning(const std::string& path, std::span<const TuningRow> rows);

/// Makes a file the table of this process, in place of the one that `NYBL_TUNING` names. Returns
/// the rows that it skipped, among them those whose Config this build lacks. Workspace sizes may
/// change with the table. On an `Error` the old table stays.
NYBL_API std::vector<std::string> load_tuning(const std::string& path);
NYBL_API void clear_tuning();

}  // namespace nybl
