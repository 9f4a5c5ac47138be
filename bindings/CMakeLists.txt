find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_core PRIVATE samebits ${CMAKE_DL_LIBS})
samebits_set_flags(_core)
samebits_unite(_core ${binding_sources})
install(TARGETS _core LIBRARY DESTINATION samebits)

nanobind_add_stub(core_stub MODULE _core OUTPUT _core.pyi
                  PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_core.pyi" DESTINATION samebits)

if(SAMEBITS_TESTS AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # The same module with the emulated backends added, for tests on a CPU without VNNI.
  nanobind_add_module(core_with_emulation NB_SUPPRESS_WARNINGS $<TARGET_OBJECTS:_core>)
  target_link_libraries(core_with_emulation PRIVATE emulated_backends samebits ${CMAKE_DL_LIBS})
  set_target_properties(core_with_emulation PROPERTIES
    OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/emulated")
endif()
