# find_package(ebbpool) gives the targets ebbpool::ebbpool, which is the shared library, and ebbpool::static.
get_filename_component(_ebbpool_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET ebbpool::ebbpool)
  add_library(ebbpool::ebbpool SHARED IMPORTED)
  set_target_properties(ebbpool::ebbpool PROPERTIES
    IMPORTED_LOCATION "${_ebbpool_prefix}/lib/libebbpool.so"
    IMPORTED_SONAME libebbpool.so
    INTERFACE_INCLUDE_DIRECTORIES "${_ebbpool_prefix}/include")

  # The functions are exported so that a copy of the library that is loaded later finds this one, and shares its pools.
  add_library(ebbpool::static STATIC IMPORTED)
  set_target_properties(ebbpool::static PROPERTIES
    IMPORTED_LOCATION "${_ebbpool_prefix}/lib/libebbpool.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_ebbpool_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m;rt"
    INTERFACE_LINK_OPTIONS "LINKER:--dynamic-list=${_ebbpool_prefix}/lib/ebbpool.exports")
endif()

unset(_ebbpool_prefix)
