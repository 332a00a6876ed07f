cmake_minimum_required(VERSION 3.15)
project(ebbpool_examples C CXX)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)
find_package(ebbpool 0.1 REQUIRED)

foreach(source pointers.c buffers.cpp)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name}-shared ${source})
  target_link_libraries(${name}-shared PRIVATE ebbpool::ebbpool)
  add_executable(${name}-static ${source})
  target_link_libraries(${name}-static PRIVATE ebbpool::static)
endforeach()
