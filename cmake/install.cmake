# What `cmake --install` gives C and C++ programs. A Python package leaves it out.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(component COMPONENT libraries)
if(SKBUILD)
  list(APPEND component EXCLUDE_FROM_ALL)
endif()
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/samebits)

install(TARGETS samebits samebits_c EXPORT samebits-targets
        ARCHIVE ${component} LIBRARY ${component} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES c/samebits.h TYPE INCLUDE ${component})
include(cmake/released_headers.cmake)
install(DIRECTORY src/samebits include/samebits ${PROJECT_BINARY_DIR}/released/samebits
        TYPE INCLUDE ${component} FILES_MATCHING PATTERN *.h)

write_basic_package_version_file(samebits-config-version.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT samebits-targets NAMESPACE samebits:: DESTINATION ${package_folder} ${component})
install(FILES cmake/samebits-config.cmake ${PROJECT_BINARY_DIR}/samebits-config-version.cmake
        DESTINATION ${package_folder} ${component})
