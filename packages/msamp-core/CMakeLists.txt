cmake_minimum_required(VERSION 3.20)
project(msamp LANGUAGES CXX)

option(MSAMP_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

# An sdist carries its own copy of csrc; a checkout has it at the root.
set(CSRC ${CMAKE_CURRENT_SOURCE_DIR}/csrc)
if(NOT EXISTS ${CSRC})
  set(CSRC ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP)

# NO_EXTRAS: link-time optimisation could move AVX2 code into the portable path.
pybind11_add_module(_C NO_EXTRAS ${CSRC}/bindings.cpp ${CSRC}/dispatch.cpp
                    ${CSRC}/kernels_portable.cpp)
target_compile_features(_C PRIVATE cxx_std_17)
# A fused multiply-add rounds once where the reference rounds twice.
target_compile_options(_C PRIVATE -Wall -Wextra -ffp-contract=off -fno-trapping-math -fno-math-errno)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_C PRIVATE ${CSRC}/kernels_avx2.cpp)
  set_source_files_properties(${CSRC}/kernels_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c;-mfma")
  target_compile_definitions(_C PRIVATE MSAMP_HAS_AVX2)
endif()

if(OpenMP_CXX_FOUND)
  target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "OpenMP was not found: the native kernels will use one thread")
endif()

if(MSAMP_SANITIZE)
  set(SANITIZERS -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  # Optimising loops with every access checked takes longer than their tests do.
  target_compile_options(_C PRIVATE ${SANITIZERS} -O0 -g1)
  target_link_options(_C PRIVATE ${SANITIZERS})
endif()

install(TARGETS _C DESTINATION msamp/_kernels)
