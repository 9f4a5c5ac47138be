cmake_minimum_required(VERSION 3.22)
project(samebits_examples LANGUAGES C CXX)

find_package(samebits 0.1 REQUIRED)

add_executable(quantize_and_run quantize_and_run.cpp)
target_link_libraries(quantize_and_run PRIVATE samebits::samebits)

add_executable(run_encoder run_encoder.c)
target_link_libraries(run_encoder PRIVATE samebits::c)
