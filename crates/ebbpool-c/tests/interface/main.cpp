// Tests of libebbpool, on the GPU if there is one and else on the host backend.
#include "../check.hpp"

int main(int argc, char** argv) { return run_tests(argc, argv); }
