// The rounds of a program, as __init__.py describes them.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <iostream>
#include <stdexcept>
#include <string>

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// `step` gives its result. The first of each round is not timed, as another process has just had the GPU.
template <class Step>
int serve_rounds(int steps, Step step) {
  for (std::string line; std::getline(std::cin, line);) {
    long result = step();
    check(cudaDeviceSynchronize());
    const auto start = std::chrono::steady_clock::now();
    for (int done = 0; done < steps; ++done) result = step();
    check(cudaDeviceSynchronize());
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    std::cout << time.count() / steps << ' ' << result << std::endl;
  }
  return 0;
}
