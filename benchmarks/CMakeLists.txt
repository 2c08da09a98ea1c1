add_subdirectory(cpu)
if(NYBL_HAS_HOPPER)
  add_subdirectory(cost_model)
endif()
