# Gives samebits::samebits, the static C++ library, and samebits::c, the shared C library.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/samebits-targets.cmake)
