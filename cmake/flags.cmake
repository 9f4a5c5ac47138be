# The flags that the same-bits promise needs. They come last, so a user's CXXFLAGS cannot undo them.
# Vectorising is off as well as contraction, because g++ 12's vectoriser fuses multiply-adds anyway.
function(samebits_set_flags target)
  target_compile_options(${target} PRIVATE
    -fno-fast-math -ffp-contract=off -fno-tree-vectorize -fno-tree-slp-vectorize -fno-math-errno
    -Wall -Wextra $<$<BOOL:${SAMEBITS_WERROR}>:-Werror>)
endfunction()

# Most of a file's time goes into the standard library's templates, which a folder can share.
function(samebits_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${SAMEBITS_UNITY} UNITY_BUILD_MODE GROUP)
  foreach(source ${ARGN})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# Instruction-set flags go on one entry file, and nowhere else.
function(samebits_add_isa target source)
  target_sources(${target} PRIVATE ${source})
  set(options ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # g++ 12 warns about the deliberately undefined vectors in its own intrinsics (its bug 105593).
    list(APPEND options -Wno-maybe-uninitialized -Wno-uninitialized)
    if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
      # It would hoist a tile's loads before it assigns registers, and spill the sums.
      list(APPEND options -fno-schedule-insns)
      # With four registers to a vector, a loop's body looks too large to inline.
      list(APPEND options --param=max-inline-insns-single=300 --param=max-inline-insns-auto=100)
    endif()
  endif()
  if(source MATCHES "vnni|avx512" AND CMAKE_CXX_FLAGS MATCHES "-fsanitize=.*undefined")
    # With UBSan their large tiles take minutes to compile. The other backends have the same loops.
    list(APPEND options -fno-sanitize=undefined)
  endif()
  if(SAMEBITS_FUZZ)
    # A kernel's branches say little about a file, and counting them is slow.
    list(APPEND options -fno-sanitize=fuzzer-no-link)
  endif()
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()
