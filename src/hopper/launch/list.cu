// A list of problems: uploads it if it is on the host, and launches one GEMM kernel for all.
#include <algorithm>

#include "core/arena.h"
#include "hopper/launch/gemm.h"
#include "hopper/launch/kernels.h"
#include "hopper/launch/tensor_maps.h"
#include "hopper/plan/candidates.h"
#include "hopper/ptx/sync.cuh"

namespace nybl::hopper {
namespace {

/// The list travels as kernel arguments, which a graph captures by value. A copy from host memory
/// would read that memory again at every replay.
template <int kCapacity>
struct Upload {
  DeviceListProblem* target;
  int count;
  DeviceListProblem entries[kCapacity];
};

constexpr int kSmallUpload = 32;
constexpr int kLargeUpload = 320;  // Arguments may take up to 32 KiB.

template <int kCapacity>
__global__ void upload_kernel(const __grid_constant__ Upload<kCapacity> upload) {
  ptx::begin_small_kernel(upload.count);
  constexpr int kWords = sizeof(DeviceListProblem) / sizeof(int);
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < upload.count * kWords;
       i += gridDim.x * blockDim.x) {
    reinterpret_cast<int*>(upload.target)[i] = reinterpret_cast<const int*>(upload.entries)[i];
  }
}

template <int kCapacity>
void upload(std::span<const DeviceListProblem> entries, DeviceListProblem* target,
            const Launcher& launcher) {
  for (std::size_t first = 0; first < entries.size(); first += kCapacity) {
    const int count = static_cast<int>(std::min<std::size_t>(entries.size() - first, kCapacity));
    Upload<kCapacity> part{target + first, count, {}};
    std::copy_n(entries.begin() + first, count, part.entries);
    launcher.launch_tasks("upload", upload_kernel<kCapacity>, count, 32, part);
  }
}

struct ListScratch {
  CUtensorMap* maps;
  DeviceListProblem* entries;
  std::size_t bytes;

  ListScratch(const core::ListProblems& list, Buffer workspace) {
    core::Arena arena(workspace);
    maps = arena.take<CUtensorMap>(kMaxBlocks * kListMapSlots * 2);
    entries = arena.take<DeviceListProblem>(list.on_device ? 0 : list.entries.size());
    bytes = arena.size();
  }
};

/// The planner sees a list as ragged groups of its mean N and K. One on the device is unknown, and
/// is taken to be large.
Workload workload_of(const core::ListProblems& list, OperandKind kind, int sm_count) {
  constexpr std::int64_t kUnknownSide = 2048;
  const auto count = static_cast<std::int64_t>(list.entries.size());
  std::int64_t tokens = 0;
  double outputs = 0;
  double products = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const auto side = [&](auto member) {
      return list.on_device ? kUnknownSide : list.entries[i].*member;
    };
    tokens += side(&DeviceListProblem::m);
    const auto area =
        static_cast<double>(side(&DeviceListProblem::m) * side(&DeviceListProblem::n));
    outputs += area;
    products += area * static_cast<double>(side(&DeviceListProblem::k));
  }
  tokens = std::max<std::int64_t>(tokens, 1);
  return {
      .kind = kind,
      .family = Family::list,
      .tokens = tokens,
      .features = std::max<std::int64_t>(outputs / tokens, 1),
      .k_blocks = static_cast<int>(products / std::max(outputs, 1.0) / k_block_elements(kind)) + 1,
      .groups = static_cast<int>(count),
      .wanted = list.options.config,
      .sm_count = sm_count,
      .is_ragged = true};
}

}  // namespace

std::vector<Config> list_configs() { return configs(OperandKind::bf16, Family::list); }

std::size_t list_workspace(const core::ListProblems& list) { return ListScratch(list, {}).bytes; }

void run_list(const core::ListProblems& list, Buffer workspace, const Launcher& launcher) {
  const ListScratch scratch(list, workspace);
  if (!list.on_device) {
    const bool small = list.entries.size() <= 4 * kSmallUpload;
    (small ? upload<kSmallUpload> : upload<kLargeUpload>)(list.entries, scratch.entries, launcher);
  }

  GemmParams params{};
  params.groups = static_cast<int>(list.entries.size());
  params.list = {list.on_device ? list.entries.data() : scratch.entries, scratch.maps,
                 list.options.config.tensormap_update.value_or(TensormapUpdate::smem)};
  params.out.dtype = list.out_dtype;
  if (launcher.dry_run() == nullptr) {
    // A pattern, in which the kernel replaces the address, the sizes and the strides.
    params.maps[kX] = params.maps[kW] = make_tensor_map({scratch.maps, DType::bf16, 0, 64, 1},
                                                        LoadPath::k_major, 1, 64, 64, kSlabRows);
  }
  const OperandKind kind = list.in_dtype == DType::bf16 ? OperandKind::bf16 : OperandKind::f16;
  GemmLaunch(workload_of(list, kind, launcher.sm_count()), launcher).launch(params);
}

}  // namespace nybl::hopper
