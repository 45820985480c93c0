# The native CPU back end. `pip install` runs this through scikit-build-core.
cmake_minimum_required(VERSION 3.18)
project(tierserve LANGUAGES NONE)

option(TIERSERVE_WERROR "Treat warnings as errors" OFF)
option(TIERSERVE_SANITIZE "Build with AddressSanitizer" OFF)
option(TIERSERVE_PYTHON "Build the Python module, not only the kernels" ON)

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
macro(add_instruction_set name lanes)
  add_library(${name} OBJECT ${source}/kernels/table.cpp)
  target_compile_definitions(${name} PRIVATE TIERSERVE_KERNELS=${name}_kernels TIERSERVE_LANES=${lanes})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE settings)
  list(APPEND objects $<TARGET_OBJECTS:${name}>)
endmacro()

add_instruction_set(portable 4)
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("int main() { return __x86_64__ + __builtin_cpu_supports(\"avx512bf16\"); }" TIERSERVE_X86)
if(TIERSERVE_X86)
  target_compile_definitions(program PRIVATE TIERSERVE_X86)
  add_instruction_set(avx2 8 -mavx2 -mfma)
  add_instruction_set(avx512 16 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512bf16)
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
