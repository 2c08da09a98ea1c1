target_sources(nybl PRIVATE
  configs.cpp formats.cpp gemm_list.cpp products.cpp route.cpp tuning.cpp)
