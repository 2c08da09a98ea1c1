// The CUDA driver and its devices. Its functions are fetched at run time, so that the library loads
// where there is none.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include "nybl/info.h"

namespace nybl::hopper {

/// These throw an `Error` that names `action`.
void check(cudaError_t status, const char* action);
void check(CUresult status, const char* action);

struct Driver {
  PFN_cuCtxGetCurrent_v4000 cuCtxGetCurrent;
  PFN_cuCtxGetDevice_v2000 cuCtxGetDevice;
  PFN_cuCtxGetId_v12000 cuCtxGetId;
  PFN_cuCtxPushCurrent_v4000 push_context;
  PFN_cuCtxPopCurrent_v4000 pop_context;
  PFN_cuDevicePrimaryCtxRetain_v7000 cuDevicePrimaryCtxRetain;
  PFN_cuGetErrorString_v6000 cuGetErrorString;
  PFN_cuGreenCtxGetDevResource_v12040 cuGreenCtxGetDevResource;
  PFN_cuLaunchKernelEx_v11060 cuLaunchKernelEx;
  PFN_cuOccupancyMaxActiveClusters_v11070 cuOccupancyMaxActiveClusters;
  PFN_cuStreamGetGreenCtx_v12040 cuStreamGetGreenCtx;
  PFN_cuTensorMapEncodeTiled_v12000 cuTensorMapEncodeTiled;
};

const Driver& driver();

/// The SMs of a Hopper at this index, or else 0: the kernels are built for sm_90a and no other.
/// Like `describe_devices`, it makes no context.
int hopper_sms(int device);
/// By its clock and its bus; an H100's where there is no such device.
int memory_gbps(int device);
BackendInfo describe_devices();

}  // namespace nybl::hopper
