#pragma once

#include <nanobind/nanobind.h>

#include <string>

namespace nibble {

// Runs one operator on NumPy arrays. Tests hold each set of tiles to the definitions through it.
nanobind::object call_operator(const std::string& name, const nanobind::tuple& arguments,
                               int threads, const std::string& kernels);

}  // namespace nibble
