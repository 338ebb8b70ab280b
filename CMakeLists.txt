cmake_minimum_required(VERSION 3.18...4.0)
project(stoker LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# For reproducible results, the compiler must not fuse or reorder floating-point operations.
add_compile_options(-ffp-contract=off -fno-fast-math -fno-math-errno)

add_subdirectory(csrc)

# Only .ci/sanitize builds this target.
if(STOKER_THREAD_POOL_TEST)
  add_executable(thread_pool_test tests/kernels/thread_pool_test.cpp)
  target_link_libraries(thread_pool_test PRIVATE stoker_core)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_kernels csrc/bindings/module.cpp csrc/bindings/compile.cpp csrc/bindings/sampling.cpp)
target_link_libraries(_kernels PRIVATE stoker_core)
install(TARGETS _kernels LIBRARY DESTINATION stoker)
# The CUDA kernels are compiled on the user's machine, for its GPU.
install(DIRECTORY csrc/common csrc/cuda DESTINATION stoker/csrc)
