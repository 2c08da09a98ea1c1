target_sources(nybl PRIVATE
  feed_forward.cpp formats.cpp gemm.cpp gemm_list.cpp product.cpp tuning.cpp)
