enable_language(C)
add_executable(c_interface_test interface_test.c)
set_target_properties(c_interface_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_definitions(c_interface_test PRIVATE
  SAMEBITS_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
target_compile_options(c_interface_test PRIVATE -pedantic)
target_link_libraries(c_interface_test PRIVATE samebits::c)
samebits_set_flags(c_interface_test)
add_test(NAME c_interface_test COMMAND c_interface_test)
# A sanitized library needs the sanitizers' C++ runtime. examples/native links as plain C.
set_target_properties(c_interface_test PROPERTIES LINKER_LANGUAGE CXX)
