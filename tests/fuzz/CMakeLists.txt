target_compile_options(samebits PRIVATE -fsanitize=fuzzer-no-link)

foreach(name model tensors)
  add_executable(fuzz_${name} fuzz_${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE samebits)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  samebits_set_flags(fuzz_${name})
endforeach()
target_sources(fuzz_model PRIVATE wire_mutator.cpp)
