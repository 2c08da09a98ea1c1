# Decides which GPU back ends are built. NYBL_WHY_MISSING gets the definitions from which the library
# says why one is not.
set(NYBL_WHY_MISSING)

if(NYBL_USABLE_ONLY)
  list(APPEND NYBL_WHY_MISSING NYBL_USABLE_ONLY)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE nvidia_gpus ERROR_QUIET)
  file(GLOB amd_nodes /sys/class/kfd/kfd/topology/nodes/*/properties)
  # A container sees the nodes of other GPUs too, and may not read them.
  execute_process(COMMAND grep -hs gfx_target_version /dev/null ${amd_nodes}
                  OUTPUT_VARIABLE amd_gpus)

  # These hide the options for this run only, so that the cache keeps what the user chose.
  set(left_out)
  if(NYBL_CUDA AND NOT nvidia_gpus MATCHES "(^|\n)9\\.0")
    set(NYBL_CUDA OFF)
    list(APPEND left_out Hopper)
  endif()
  if(NYBL_GFX950 AND NOT amd_gpus MATCHES " 90500")
    set(NYBL_GFX950 OFF)
    list(APPEND left_out gfx950)
  endif()
  foreach(name IN LISTS left_out)
    message(STATUS "nybl: leaving out the ${name} back end, as this machine has no such GPU; "
                   "`make build-all` or -DNYBL_USABLE_ONLY=OFF builds it")
  endforeach()
endif()

if(NYBL_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(nvcc ${CMAKE_CUDA_COMPILER})
  else()
    # An old nvcc fails that check if it does not know the host's compiler. Look again next time.
    unset(CMAKE_CUDA_COMPILER CACHE)
    set(nvcc nvcc)
    if(DEFINED ENV{CUDACXX})
      set(nvcc $ENV{CUDACXX})
    endif()
  endif()
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE nvcc_version ERROR_QUIET)

  if(nvcc_version MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 12.8)
    list(APPEND NYBL_WHY_MISSING NYBL_OLD_NVCC="${CMAKE_MATCH_1}")
    message(WARNING "nybl: building without the Hopper back end, which needs nvcc 12.8 or later; "
                    "${nvcc} is ${CMAKE_MATCH_1}")
  elseif(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    find_package(CUDAToolkit REQUIRED)
    set(NYBL_HAS_HOPPER ON)
  else()
    message(STATUS "nybl: building without the Hopper back end, which needs a working nvcc")
  endif()
endif()
