# Laid out as CCCL's tuning build is, with C in place of CUDA.
cmake_minimum_required(VERSION 3.20)
project(standin C)
add_subdirectory(bench)
