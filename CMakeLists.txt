cmake_minimum_required(VERSION 3.18)
project(gbdist LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS kernels/cpu/*.cpp)
nanobind_add_module(_native NOMINSIZE ${sources})
target_include_directories(_native PRIVATE kernels)
target_link_libraries(_native PRIVATE Threads::Threads)
# Contraction would round differently on each processor. The other two let loops with comparisons
# and rounding vectorise, and change no result.
target_compile_options(_native PRIVATE
  -ffp-contract=off -fno-trapping-math -fno-math-errno -Wall -Wextra)

install(TARGETS _native LIBRARY DESTINATION gbdist/numerics)
add_subdirectory(kernels/net)
# NVRTC compiles these at first use. An editable install reads them from the checkout.
if(NOT SKBUILD_STATE STREQUAL "editable")
  install(DIRECTORY kernels/common kernels/cuda DESTINATION gbdist/_kernels)
endif()
