find_package(OpenMP REQUIRED COMPONENTS CXX)
target_sources(nybl PRIVATE elements.cpp products.cpp quantize.cpp quantize_scaled.cpp route.cpp)
target_link_libraries(nybl PRIVATE OpenMP::OpenMP_CXX)
