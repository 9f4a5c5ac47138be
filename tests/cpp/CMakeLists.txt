set(SAMEBITS_GTEST_SOURCE "" CACHE PATH "GoogleTest's sources, where no build of it is installed")
if(SAMEBITS_GTEST_SOURCE)
  option(BUILD_GMOCK "" OFF)
  option(INSTALL_GTEST "" OFF)
  set(CMAKE_POLICY_VERSION_MINIMUM 3.10)  # silences a warning about its age
  add_subdirectory(${SAMEBITS_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(samebits_tests ${test_sources})

add_test(NAME samebits_tests COMMAND samebits_tests)

# For ThreadSanitizer, which need not build the rest.
add_executable(thread_tests EXCLUDE_FROM_ALL
               base/thread_pool_test.cpp engine/engine_test.cpp runtime/session_test.cpp)
foreach(program samebits_tests thread_tests)
  target_include_directories(${program} PRIVATE .)
  target_link_libraries(${program} PRIVATE samebits GTest::gtest_main)
  target_compile_definitions(${program} PRIVATE
    SAMEBITS_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
  set_target_properties(${program} PROPERTIES UNITY_BUILD ${SAMEBITS_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  samebits_set_flags(${program})
endforeach()

add_executable(list_backends emulation/list_backends.cpp)
target_link_libraries(list_backends PRIVATE samebits)
samebits_set_flags(list_backends)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  find_path(SIMDE_INCLUDE_DIR simde/x86/avx512.h REQUIRED)
  add_library(emulated_backends OBJECT emulation/register.cpp)
  foreach(isa avx512vnni avxvnni)
    samebits_add_isa(emulated_backends emulation/isa_${isa}.cpp -mavx2 -mfma -mf16c -Wno-psabi)
  endforeach()
  target_include_directories(emulated_backends SYSTEM PRIVATE ${SIMDE_INCLUDE_DIR})
  target_link_libraries(emulated_backends PRIVATE samebits)
  samebits_set_flags(emulated_backends)
  target_link_libraries(samebits_tests PRIVATE emulated_backends)
endif()
