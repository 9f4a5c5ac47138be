file(STRINGS samebits.h api_major REGEX "^#define SAMEBITS_API_MAJOR")
string(REGEX MATCH "[0-9]+" api_major "${api_major}")

add_library(samebits_c SHARED samebits.cpp engine.cpp)
add_library(samebits::c ALIAS samebits_c)
set_target_properties(samebits_c PROPERTIES EXPORT_NAME c SOVERSION ${api_major})
target_include_directories(samebits_c PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_link_libraries(samebits_c PRIVATE samebits)
samebits_set_flags(samebits_c)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # The standard library's templates would be exported too.
  target_link_options(samebits_c PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endif()
