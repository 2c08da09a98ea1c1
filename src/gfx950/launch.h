// Finds the devices, loads the embedded code objects onto them and starts their kernels.
#pragma once

#include <cstdint>
#include <string>

#include "core/backend.h"

namespace nybl::gfx950 {

/// These throw if HIP is missing or fails.
int device_count();
bool is_gfx950(int device);
std::string device_name(int device);

/// The file under kernels/ that holds a kernel.
enum class CodeObject : std::uint8_t { gemm, reduce, relayout, convert };

struct Grid {
  std::int64_t x = 1;
  std::int64_t y = 1;
};

/// `arguments` points to the kernel's one parameter, which is copied before this returns. A dry run
/// only notes `step`, with the size of the grid.
void launch(CodeObject code, const std::string& kernel, Grid grid, void* arguments,
            const core::Call& call, Step step = {});

}  // namespace nybl::gfx950
