# The native CPU back end. `pip install` runs this through scikit-build-core.
cmake_minimum_required(VERSION 3.18)
project(tierserve LANGUAGES NONE)

option(TIERSERVE_WERROR "Treat warnings as errors" OFF)
option(TIERSERVE_SANITIZE "Build with AddressSanitizer" OFF)
option(TIERSERVE_PYTHON "Build the Python module, not only the kernels" ON)
option(TIERSERVE_TWIN "Build tests/native/twin.cpp" OFF)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "Found neither GCC nor Clang: tierserve will run on PyTorch, which is several times slower on a CPU.")
  return()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

set(source ${CMAKE_CURRENT_SOURCE_DIR}/server/tierserve/backends/native/csrc)

# Left to itself, the compiler fuses a multiply and an add in one copy of a loop and not in another, and a row's
# result comes to depend on its batch. The kernels read one buffer as several types, so aliasing is allowed.
add_library(settings INTERFACE)
target_compile_options(settings INTERFACE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra)
target_link_libraries(settings INTERFACE Threads::Threads)
if(TIERSERVE_WERROR)
  target_compile_options(settings INTERFACE -Werror)
endif()
if(TIERSERVE_SANITIZE)
  target_compile_options(settings INTERFACE -fsanitize=address -fno-omit-frame-pointer -O1 -g1)
  target_link_options(settings INTERFACE -fsanitize=address)
endif()

add_library(program OBJECT ${source}/arena.cpp ${source}/dispatch.cpp ${source}/pool.cpp ${source}/product.cpp
                           ${source}/record.cpp ${source}/replay.cpp ${source}/step.cpp)
target_link_libraries(program PRIVATE settings)

# Plain code is linked first. Where objects share an inline function, the linker keeps the first copy.
set(objects $<TARGET_OBJECTS:program>)
set(built "")
include(CheckCXXSourceCompiles)

# A set is left out unless the compiler takes its flags and the assembler its `instruction`.
macro(add_instruction_set name lanes instruction)
  string(MAKE_C_IDENTIFIER ${name} id)
  string(JOIN " " CMAKE_REQUIRED_FLAGS ${ARGN})
  check_cxx_source_compiles("int main() { asm(\"${instruction}\"); }" TIERSERVE_BUILDS_${id})
  unset(CMAKE_REQUIRED_FLAGS)
  if(TIERSERVE_BUILDS_${id})
    add_library(${id} OBJECT ${source}/kernels/table.cpp)
    target_compile_definitions(${id} PRIVATE TIERSERVE_KERNELS=${id}_kernels TIERSERVE_LANES=${lanes})
    # The kernels are written in vectors. The compiler would turn their few scalar loops into slow scatters.
    target_compile_options(${id} PRIVATE -fno-tree-vectorize ${ARGN})
    target_link_libraries(${id} PRIVATE settings)
    list(APPEND objects $<TARGET_OBJECTS:${id}>)
    string(PREPEND built "SET(\"${name}\", ${id}_kernels, has_${id})\n")
  endif()
endmacro()

# From the plainest to the best. kernels/formats.h has each one's entry, and dispatch.cpp its test.
add_instruction_set(portable 4 "")
check_cxx_source_compiles("int main() { return __x86_64__; }" TIERSERVE_X86)
if(TIERSERVE_X86)
  set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 8 "" -mavx2 -mfma)
  add_instruction_set(avx-vnni 8 "{vex} vpdpbusd %ymm0, %ymm0, %ymm0" -mavx2 -mfma -mavxvnni)
  add_instruction_set(avx512-bw 16 "" ${avx512})
  add_instruction_set(avx512-vnni 16 "vpdpbusd %zmm0, %zmm0, %zmm0" ${avx512} -mavx512vnni)
  add_instruction_set(avx512 16 "vdpbf16ps %zmm0, %zmm0, %zmm0" ${avx512} -mavx512vnni -mavx512bf16)
else()
  add_instruction_set(neon-dot 4 "sdot v0.4s, v0.16b, v0.16b" -march=armv8.2-a+dotprod)
  add_instruction_set(neon-i8mm 4 "smmla v0.4s, v0.16b, v0.16b" -march=armv8.2-a+dotprod+i8mm)
endif()
file(CONFIGURE OUTPUT instruction_sets.inc CONTENT "${built}")
target_include_directories(program PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

if(TIERSERVE_TWIN)
  add_executable(twin tests/native/twin.cpp ${objects})
  target_include_directories(twin PRIVATE ${source})
  target_link_libraries(twin PRIVATE settings)
endif()

if(NOT TIERSERVE_PYTHON)
  return()
endif()
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(WARNING "Found no Python headers: tierserve will run on PyTorch, which is several times slower on a CPU.")
  return()
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_kernels NB_SUPPRESS_WARNINGS ${source}/module.cpp ${objects})
target_link_libraries(_kernels PRIVATE settings)
install(TARGETS _kernels LIBRARY DESTINATION tierserve/backends/native)
