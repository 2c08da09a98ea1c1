// A row of the tuning file, to and from its cells.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/csv.h"
#include "nybl/tuning.h"

namespace nybl::core {

// Each row carries the version, so that sorting cannot lose it, and last, so that a cut row shows.
inline constexpr std::array kTuningColumns{
    "backend",          "operation", "x",       "w",         "precision",
    "experts",          "n",         "k",       "m",         "tile_m",
    "tile_n",           "tile_k",    "split_k", "cluster_m", "cluster_n",
    "tensormap_update", "version"};

/// A file's header: all of `kTuningColumns` in any order, and any others.
using Columns = std::vector<std::string>;

/// Throws an `Error` that names the column of a bad cell.
TuningRow parse_row(const CsvRecord& record, const Columns& columns);

/// In the order of `kTuningColumns`.
std::vector<std::string> format_row(const TuningRow& row);

/// Writes only the cells whose meaning changes, so that the others stay as they were typed.
void fill_row(CsvRecord& record, const Columns& columns, const TuningRow& row);

}  // namespace nybl::core
